/* The callable that CuPy calls for pinned host memory, and the object whose destructor frees it. */
#include "../runtime/fences.h"
#include "../runtime/pinned.h"
#include "clients.h"

typedef struct {
    PyObject_HEAD
    Block *block;
    uint64_t ptr, size;
    bool is_staged; /* It stages an upload, and CuPy keeps it until that copy is done. */
    PyObject *state;
} PinnedObject;

/* The items of the tuple that each callable is bound to */
enum { ROUTES, UPLOADERS, POINTER_TYPE, MEMORY_TYPE, ON_MISS, STATE_SIZE };

static const Place ON_HOST = {HOST, NO_STREAM, 0};

static PyObject *pinned_free(PinnedObject *self, PyObject *UNUSED(nothing))
{
    Block *block = __atomic_exchange_n(&self->block, NULL, __ATOMIC_ACQ_REL);
    Place place;

    self->ptr = self->size = 0;
    runtime_lock();
    int device = this_thread && this_thread->last ? this_thread->last->device : 0;
    if (block && self->is_staged) {
        model_unpin(core_of(block->segment->account)->model, block->requested, heap.now++);
        core_log_block(block, ACTION_FREE_REQUESTED, block->stack);
        core_return(block);
    }
    runtime_unlock();
    if (block && !self->is_staged) {
        net_freed -= block->size; /* It counts only device memory. */
        cupy_place_in_destructor(&place, device);
        python_free(block, &place);
    }
    Py_RETURN_NONE;
}

static void pinned_dealloc(PinnedObject *self)
{
    Py_DECREF(pinned_free(self, NULL));
    Py_XDECREF(self->state);
    object_free(self);
}

/* Records a copy that has just been queued on a stream. The stream is marked at once, so that the
 * buffer does not wait for later work. */
static PyObject *pinned_note_copy(PinnedObject *self, PyObject *arguments)
{
    int device;
    intptr_t handle;

    if (!PyArg_ParseTuple(arguments, "in", &device, &handle))
        return NULL;
    if (self->is_staged)
        Py_RETURN_NONE;
    runtime_lock();
    Stream *stream = stream_at(&(Place){device, cupy_key(handle), 0});
    bool is_noted = stream && (!self->block || pinned_record_copy(self->block, stream));
    if (is_noted)
        fence_run(&(Fence){.scope = ASK_MARK, .device = device, .own = stream});
    runtime_unlock();
    return is_noted ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* Poses as CuPy's class for `isinstance`. */
static PyObject *pinned_get_class(PinnedObject *self, void *UNUSED(closure))
{
    return Py_NewRef(PyTuple_GET_ITEM(self->state, MEMORY_TYPE));
}

static PyMemberDef pinned_members[] = {
    {"ptr", T_ULONG, offsetof(PinnedObject, ptr), READONLY, NULL},
    {"size", T_ULONG, offsetof(PinnedObject, size), READONLY, NULL},
    {NULL},
};
static PyMethodDef pinned_methods[] = {
    {"free", (PyCFunction)pinned_free, METH_NOARGS, NULL},
    {"_note_copy", (PyCFunction)pinned_note_copy, METH_VARARGS, NULL},
    {NULL},
};
static PyGetSetDef pinned_properties[] = {{"__class__", (getter)pinned_get_class, 0, 0, 0}, {0}};

static PyObject *pinned_to_int(PinnedObject *self)
{
    return PyLong_FromUnsignedLong(self->ptr);
}

static PyType_Slot pinned_slots[] = {
    {Py_tp_dealloc, pinned_dealloc}, {Py_tp_members, pinned_members},   {Py_nb_int, pinned_to_int},
    {Py_tp_methods, pinned_methods}, {Py_tp_getset, pinned_properties}, {0},
};

PyType_Spec pinned_spec = {"allocator._core.PinnedMemory", sizeof(PinnedObject), 0,
                           FINAL_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, pinned_slots};

/* A buffer that waits for a long job would pin all of a larger segment that it was cut from. That
 * is likely while others wait, and in a segment that was rounded up because the device was busy. */
static bool would_pin(const Segment *segment, uint64_t size)
{
    return segment->size > model_pinned_size(size) &&
           (segment->account->totals.bytes[USE_PENDING] ||
            (segment->padding && segment->size == model_pinned_size(segment->size)));
}

/* Returns the best large fit that would not pin its segment. `is_apart` is set if a fit was passed
 * over, or if there is none and other buffers are waiting. */
static Block *large_fit(const Arena *arena, uint64_t size, bool *is_apart)
{
    Block *fit = heap_best_fit(arena, CLASS_LARGE, heap_round(size));

    *is_apart = !fit && arena->account->totals.bytes[USE_PENDING];
    for (; fit && would_pin(fit->segment, size); *is_apart = true)
        fit = heap_best_fit(arena, CLASS_LARGE, fit->size + 1);
    return fit;
}

static Arena *open_arena(Routes *routes)
{
    const Route *route = routes_find(routes, stream_find(HOST, NO_STREAM), &ON_HOST);
    return route && *routes_account(routes, HOST) ? route->arena : NULL;
}

/* Takes a large block with `large_fit`. Where the usual best fit will do, it takes nothing and
 * leaves `is_apart` false. */
static Block *take_large(Routes *routes, uint64_t size, int device, bool *is_apart)
{
    runtime_lock();
    Arena *arena = open_arena(routes);
    Block *fit = arena ? large_fit(arena, size, is_apart) : NULL;
    if (!fit && arena && arena->account->totals.bytes[USE_PENDING]) {
        fence_run(&(Fence){.scope = ASK_HOLDING, .device = device, .is_current = true});
        if ((arena = open_arena(routes)) && !(fit = large_fit(arena, size, is_apart)) &&
            pinned_end_guesses(arena->account, size))
            fit = large_fit(arena, size, is_apart);
    }
    Block *block = fit && *is_apart ? heap_take_from(&heap, arena, fit, size) : NULL;
    core_record_take(block, this_thread, NULL, true);
    runtime_unlock();
    return block;
}

static Block *take_cached(Routes *routes, uint64_t size, int device, bool *is_apart)
{
    Block *block = size > HEAP_SMALL_MAX ? take_large(routes, size, device, is_apart) : NULL;

    if (*is_apart || (block = pool_alloc(routes, size, &ON_HOST, false, NULL)))
        return block;
    runtime_lock();
    const Arena *arena = open_arena(routes);
    bool has_more = arena && pinned_end_guesses(arena->account, size);
    runtime_unlock();
    return has_more ? pool_alloc(routes, size, &ON_HOST, false, NULL) : NULL;
}

/* Returns a block from the cache or the slow path. For zero bytes it returns NULL with no error. */
static Block *take(PyObject *state, PyObject *request, bool is_staged)
{
    Routes *routes = &((RoutesObject *)PyTuple_GET_ITEM(state, ROUTES))->routes;
    Py_ssize_t size = PyLong_CheckExact(request) ? PyLong_AsSsize_t(request) : 0;
    Block *block = NULL;
    bool is_apart = false;
    Place place;

    if (size > 0 && (uint64_t)size <= HEAP_SIZE_MAX && driver.capture_info &&
        cupy_report_streams(&place) && !place.capture)
        block = take_cached(routes, size, place.device, &is_apart);
    if (block)
        return block;
    PyErr_Clear(); /* The slow path raises a clearer error. */
    PyObject *handle =
        PyObject_CallFunction(PyTuple_GET_ITEM(state, ON_MISS), "OOO", request,
                              is_staged ? Py_True : Py_False, is_apart ? Py_True : Py_False);
    block = handle && handle != Py_None ? block_claim(handle) : NULL;
    Py_XDECREF(handle);
    return block;
}

static PyObject *pinned_malloc(PyObject *state, PyObject *arguments, PyObject *keywords)
{
    PyObject *size = PyTuple_GET_SIZE(arguments) == 1 ? PyTuple_GET_ITEM(arguments, 0) : NULL;
    PinnedObject *memory;

    if (((!size || keywords) &&
         !PyArg_ParseTupleAndKeywords(arguments, keywords, "O", (char *[]){"size", NULL}, &size)) ||
        !(memory = (PinnedObject *)PyType_GenericAlloc(types.pinned, 0)))
        return NULL;
    memory->state = Py_NewRef(state);
    memory->is_staged = PyEval_GetGlobals() == PyTuple_GET_ITEM(state, UPLOADERS);
    if ((memory->block = take(state, size, memory->is_staged))) {
        memory->ptr = block_address(memory->block);
        memory->size = memory->block->size;
        net_freed += memory->size; /* It counts only device memory. */
        runtime_lock();
        pinned_record_take(memory->block, this_thread);
        runtime_unlock();
    }
    PyObject *pointer_type = PyTuple_GET_ITEM(state, POINTER_TYPE);
    PyObject *pointer =
        PyErr_Occurred() ? NULL : PyObject_CallFunction(pointer_type, "Oi", memory, 0);
    Py_DECREF(memory);
    return pointer;
}

static PyObject *bind_pinned(PyObject *UNUSED(module), PyObject *state)
{
    static PyMethodDef method = {"malloc", _PyCFunction_CAST(pinned_malloc),
                                 METH_VARARGS | METH_KEYWORDS, NULL};

    if (PyTuple_GET_SIZE(state) != STATE_SIZE ||
        !Py_IS_TYPE(PyTuple_GET_ITEM(state, ROUTES), types.routes))
        return PyErr_Format(PyExc_TypeError, "expected routes, and four more arguments");
    return PyCFunction_New(&method, state);
}

PyMethodDef pinned_functions[] = {
    {"bind_pinned", bind_pinned, METH_VARARGS, NULL},
    {"is_kept_beside", cupy_is_kept_beside, METH_VARARGS, NULL},
    {NULL},
};
