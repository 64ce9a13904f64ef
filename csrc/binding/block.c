/* The memory behind an array: how it is allocated, and what its destructor does.
 *
 * Destructors run on any thread, inside the collector, during a capture, after a fork and at exit.
 * An ordinary free touches only the heap. Any other parks the block and lets Python decide.
 */
#include "core.h"

static __attribute__((noinline)) Block *take_with_stack(ArenaObject *arena, SizeClass size_class,
                                                        uint64_t size, bool thrifty, int frames)
{
    Backtrace trace;

    backtrace_read(&trace, frames);
    core_lock();
    Block *block = heap_take(&core.heap, arena->arena, size_class, size, thrifty);
    if (block)
        block->stack = stack_intern(&core.history, &trace);
    return block;
}

PyObject *block_allocate(ArenaObject *arena, SizeClass size_class, uint64_t size, bool thrifty,
                         bool missed)
{
    int frames = FLAG(history.max_frames);
    Block *block;

    if (UNLIKELY(frames)) {
        block = take_with_stack(arena, size_class, size, thrifty, frames);
    } else {
        core_lock();
        block = heap_take(&core.heap, arena->arena, size_class, size, thrifty);
    }
    if (LIKELY(block)) {
        Account *account = &arena->account->account;
        log_event(ACTION_ALLOC, account, block_address(block), size, arena->arena->stream,
                  block->stack);
        for (; missed && account; account = account->parent)
            ACCOUNT_OBJECT(account)->misses++;
    }
    core_unlock();
    return LIKELY(block) ? cupy_wrap(block, arena->account->device) : NULL;
}

static inline void log_block(Action action, const Block *block)
{
    log_event(action, block->segment->account, block_address(block), block->requested,
              block->arena->stream, NULL);
}

bool block_return(Block *block)
{
    uint64_t size = block->size;

    log_block(ACTION_FREE_COMPLETED, block);
    if (UNLIKELY(block->stack))
        stack_release(&core.history, block->stack);
    block = heap_free(&core.heap, block);

    const Segment *segment = block->segment;
    for (const Account *account = segment->account; account; account = account->parent) {
        uint64_t cached = account->totals.bytes[USE_CACHED];
        uint64_t max_cache = ACCOUNT_OBJECT(account)->max_cache;
        /* A cache that stays over its ceiling, for want of anything to give back, must not make
         * every free slow. */
        if (UNLIKELY(cached > max_cache) &&
            (ACCOUNT_OBJECT(segment->account)->overdue || cached <= max_cache + size ||
             segment->cached == segment->size ||
             (SEGMENT_OBJECT(segment)->expandable && block->size >= 2 * HEAP_SMALL_MAX)))
            return true;
    }
    return false;
}

void call_from_destructor(PyObject *callback, const char *format, ...)
{
    PyObject *type, *value, *traceback;
    va_list values;

    PyErr_Fetch(&type, &value, &traceback);
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = arguments ? PyObject_Call(callback, arguments, NULL) : NULL;
    if (!result)
        PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
    Py_XDECREF(arguments);
    PyErr_Restore(type, value, traceback);
}

/* Whether a capture may have recorded a use of the block that does not come before its reuse.
 * `capture` is the current stream's. */
static bool graph_may_use(const Block *block, uint64_t capture)
{
    if (capture && capture != CAPTURE_BROKEN && capture != block->arena->capture)
        return true;
    for (size_t i = 0; i < core.open_capture_count; i++)
        if (core.open_captures[i].thread == thread_serial() &&
            core.open_captures[i].capture != block->arena->capture)
            return true;
    return false;
}

void block_drop(Block *block)
{
    AccountObject *account = ACCOUNT_OBJECT(block->arena->account);
    uint64_t capture = cupy_current_capture(account->device);

    core_lock();
    log_block(ACTION_FREE_REQUESTED, block);
    if (UNLIKELY(block->streams || graph_may_use(block, capture))) {
        heap_park(&core.heap, block, BLOCK_PENDING);
        core_unlock();
        parked_hand_over(block);
        return;
    }
    PyObject *trim = block_return(block) ? Py_NewRef(account->owner) : NULL;
    core_unlock();
    if (UNLIKELY(trim)) {
        if (python_reachable())
            call_from_destructor(core.on_surplus, "(O)", trim);
        Py_DECREF(trim);
    }
}

static __attribute__((noinline)) void drop_between_hooks(PyObject *self, Block *block)
{
    int device = ACCOUNT_OBJECT(block->segment->account)->device;
    unsigned long long size = block->size, address = block_address(block), id = (uintptr_t)self;
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    bool active = python_reachable() && cupy_hooks_active();
    if (active)
        call_from_destructor(core.on_hooked_free, "siKKK", "free_preprocess", device, size, address,
                             id);
    block_drop(block);
    if (active)
        call_from_destructor(core.on_hooked_free, "siKKK", "free_postprocess", device, size,
                             address, id);
    PyErr_Restore(type, value, traceback);
}

static inline void drop(PyObject *self, Block *block)
{
    if (UNLIKELY(FLAG(hooked)))
        drop_between_hooks(self, block);
    else
        block_drop(block);
}

static void block_dealloc(PyObject *self)
{
    Block *block = *cupy_block_slot(self);

    if (LIKELY(block))
        drop(self, block);
    cupy_memory_dealloc(self);
}

static PyObject *block_free(PyObject *self, PyObject *UNUSED(nothing))
{
    PyObject *zero = PyLong_FromLong(0);
    int failed = PyObject_SetAttrString(self, "ptr", zero);

    Py_DECREF(zero);
    if (failed)
        return NULL;
    core_lock();
    Block *block = *cupy_block_slot(self);
    *cupy_block_slot(self) = NULL;
    core_unlock();
    if (block)
        drop(self, block);
    Py_RETURN_NONE;
}

static PyObject *block_get_segment(PyObject *self, void *UNUSED(closure))
{
    core_lock();
    Block *block = *cupy_block_slot(self);
    PyObject *segment = Py_NewRef(block ? (PyObject *)SEGMENT_OBJECT(block->segment) : Py_None);
    core_unlock();
    return segment;
}

/* None once its stream is gone, since the handle may by now be another's. */
static PyObject *block_get_stream(PyObject *self, void *UNUSED(closure))
{
    core_lock();
    Block *block = *cupy_block_slot(self);
    const Arena *arena = block ? block->arena : NULL;
    bool live = arena && arena->kind == ARENA_STREAM && !arena->successor;
    int64_t stream = live ? arena->stream : 0;
    core_unlock();
    return live ? PyLong_FromLongLong(stream) : Py_NewRef(Py_None);
}

/* The block's dict of recorded streams; the given one becomes it if it has none yet. */
static PyObject *block_recorded_streams(PyObject *self, PyObject *fresh)
{
    core_lock();
    Block *block = *cupy_block_slot(self);
    if (block && !block->streams)
        block->streams = Py_NewRef(fresh);
    PyObject *streams = Py_NewRef(block ? block->streams : fresh);
    core_unlock();
    return streams;
}

static PyMethodDef block_methods[] = {
    {"free", block_free, METH_NOARGS, "Return the memory to its pool. Later calls do nothing."},
    {"_recorded_streams", block_recorded_streams, METH_O, NULL},
    {NULL},
};

static PyGetSetDef block_properties[] = {
    {"_segment", block_get_segment, NULL, NULL, NULL},
    {"_stream", block_get_stream, NULL, NULL, NULL},
    {NULL},
};

PyType_Slot block_slots[] = {
    {Py_tp_doc, "Device memory from a CachingPool."},
    {Py_tp_dealloc, block_dealloc},
    {Py_tp_methods, block_methods},
    {Py_tp_getset, block_properties},
    {0},
};
