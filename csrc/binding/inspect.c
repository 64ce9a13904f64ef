/* Statistics and snapshots, each read in one go so that its figures agree with one another. */
#include "core.h"

typedef unsigned long long Count;

static bool all_accounts(PyObject *tuple)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(tuple, i), core.account_type)) {
            PyErr_Format(PyExc_TypeError, "expected a tuple of accounts");
            return false;
        }
    }
    return true;
}

static AccountObject *account_at(PyObject *tuple, Py_ssize_t index)
{
    return (AccountObject *)PyTuple_GET_ITEM(tuple, index);
}

static PyObject *measure(PyObject *UNUSED(module), PyObject *arguments)
{
    AccountObject *whole;
    PyObject *parts;
    Census census = {0};

    if (!PyArg_ParseTuple(arguments, "O!O!", core.account_type, &whole, &PyTuple_Type, &parts) ||
        !all_accounts(parts))
        return NULL;
    core_lock();
    Totals totals = whole->account.totals;
    uint64_t misses = whole->misses;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parts); i++)
        heap_census(&core.heap, &account_at(parts, i)->account, &census);
    core_unlock();

    const struct {
        const char *name;
        Count value;
    } figures[] = {
        {"reserved_bytes", heap_reserved(&totals)},
        {"allocated_bytes", totals.bytes[USE_ALLOCATED]},
        {"cached_bytes", totals.bytes[USE_CACHED]},
        {"pending_bytes", totals.bytes[USE_PENDING]},
        {"graph_bytes", totals.bytes[USE_GRAPH]},
        {"requested_bytes", totals.requested},
        {"fragmented_bytes", census.fragmented_bytes},
        {"fragments", census.fragments},
        {"free_blocks", census.free_blocks},
        {"largest_free_bytes", census.largest_free},
        {"peak_allocated_bytes", totals.peak_allocated},
        {"peak_reserved_bytes", totals.peak_reserved},
        {"allocations", totals.live_blocks},
        {"segments", census.segments},
        {"hits", totals.served - misses},
        {"misses", misses},
    };
    PyObject *result = PyDict_New();
    for (size_t i = 0; result && i < Py_ARRAY_LENGTH(figures); i++) {
        PyObject *value = PyLong_FromUnsignedLongLong(figures[i].value);
        if (!value || PyDict_SetItemString(result, figures[i].name, value) < 0)
            Py_CLEAR(result);
        Py_XDECREF(value);
    }
    return result;
}

static PyObject *list_frames(const Stack *stack)
{
    PyObject *frames = PyList_New(0);

    for (int i = 0; frames && stack && i < stack->depth; i++) {
        Frame frame = stack->frames[i];
        int line = PyCode_Addr2Line(frame.code, (int)frame.instruction);
        if (!list_append_new(
                frames, Py_BuildValue("OiO", frame.code->co_filename, line, frame.code->co_name)))
            Py_CLEAR(frames);
    }
    return frames;
}

/* A key into `stacks`, where each distinct stack is spelled out once. */
static PyObject *stack_key(const Stack *stack, PyObject *stacks)
{
    PyObject *key = PyLong_FromVoidPtr((void *)stack);

    if (key && !PyDict_Contains(stacks, key)) {
        PyObject *frames = list_frames(stack);
        if (!frames || PyDict_SetItem(stacks, key, frames) < 0)
            Py_CLEAR(key);
        Py_XDECREF(frames);
    }
    return key;
}

static PyObject *list_blocks(const Segment *segment, PyObject *stacks)
{
    PyObject *blocks = PyList_New(0);

    for (const Block *block = segment->first; blocks && block; block = block->next) {
        bool busy = block->state != BLOCK_FREE;
        if (!list_append_new(blocks,
                             Py_BuildValue("KKIiLKN", (Count)block->offset, (Count)block->size,
                                           block->state, block->arena->kind,
                                           (long long)block->arena->stream,
                                           (Count)(busy ? block->requested : 0),
                                           stack_key(busy ? block->stack : NULL, stacks))))
            Py_CLEAR(blocks);
    }
    return blocks;
}

static PyObject *list_segments(const Account *account, PyObject *stacks)
{
    PyObject *segments = PyList_New(0);

    for (Segment *segment = account->segments; segments && segment; segment = segment->next) {
        SegmentObject *object = SEGMENT_OBJECT(segment);
        if (!list_append_new(segments, Py_BuildValue("OLN", object, (long long)object->stream,
                                                     list_blocks(segment, stacks))))
            Py_CLEAR(segments);
    }
    return segments;
}

static PyObject *list_events(const History *history, PyObject *stacks)
{
    PyObject *events = PyList_New(0);
    size_t first = history->written > history->capacity ? history->written - history->capacity : 0;

    for (size_t i = first; events && i < history->written; i++) {
        const Event *event = &history->events[i % history->capacity];
        if (!list_append_new(events,
                             Py_BuildValue("iiIKKLLN", event->action, event->device, event->pool_id,
                                           (Count)event->address, (Count)event->size,
                                           (long long)event->stream, (long long)event->time_us,
                                           stack_key(event->stack, stacks))))
            Py_CLEAR(events);
    }
    return events;
}

static PyObject *dump(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *accounts;
    int with_events;

    if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &accounts, &with_events) ||
        !all_accounts(accounts))
        return NULL;
    PyObject *stacks = PyDict_New(), *layouts = stacks ? PyList_New(0) : NULL;

    int token = core_lock_for_listing();
    for (Py_ssize_t i = 0; layouts && i < PyTuple_GET_SIZE(accounts); i++)
        if (!list_append_new(layouts, list_segments(&account_at(accounts, i)->account, stacks)))
            Py_CLEAR(layouts);
    PyObject *events = !layouts      ? NULL
                       : with_events ? list_events(&core.history, stacks)
                                     : PyList_New(0);
    core_unlock_after_listing(token);
    return Py_BuildValue("NNN", layouts, events, stacks);
}

static PyObject *set_history(PyObject *UNUSED(module), PyObject *arguments)
{
    Py_ssize_t capacity;
    int max_frames;

    if (!PyArg_ParseTuple(arguments, "ni", &capacity, &max_frames))
        return NULL;
    if (capacity < 0 || max_frames < 0 || max_frames > MAX_FRAMES)
        return PyErr_Format(PyExc_ValueError, "the history's bounds are out of range");
    Event *events = capacity ? PyMem_RawCalloc(capacity, sizeof *events) : NULL;
    if (capacity && !events)
        return PyErr_NoMemory();
    core_lock();
    events = history_restart(&core.history, events, capacity, max_frames);
    core_unlock();
    PyMem_RawFree(events);
    Py_RETURN_NONE;
}

static PyObject *note(PyObject *UNUSED(module), PyObject *arguments)
{
    int action, device;
    unsigned int pool_id;
    Count address, size;
    long long stream;
    Backtrace trace;

    if (!PyArg_ParseTuple(arguments, "iiIKKL", &action, &device, &pool_id, &address, &size,
                          &stream))
        return NULL;
    backtrace_read(&trace, FLAG(history.max_frames));
    core_lock();
    if (core.history.capacity) {
        Stack *stack = stack_intern(&core.history, &trace);
        history_append(&core.history,
                       (Event){action, device, pool_id, address, size, stream, .stack = stack});
        stack_release(&core.history, stack);
    }
    core_unlock();
    Py_RETURN_NONE;
}

PyMethodDef inspect_functions[] = {
    {"measure", measure, METH_VARARGS, NULL},
    {"dump", dump, METH_VARARGS, NULL},
    {"set_history", set_history, METH_VARARGS, NULL},
    {"note", note, METH_VARARGS, NULL},
    {NULL},
};
