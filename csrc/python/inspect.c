/* Statistics and snapshots, each read in one go so that its figures agree with one another. */
#include "python.h"

static int convert_cores(PyObject *tuple, void *result)
{
    bool sound = PyTuple_Check(tuple);

    for (Py_ssize_t i = 0; sound && i < PyTuple_GET_SIZE(tuple); i++)
        sound = Py_IS_TYPE(PyTuple_GET_ITEM(tuple, i), types.core);
    *(PyObject **)result = tuple;
    return sound || PyErr_Format(PyExc_TypeError, "expected a tuple of PoolCore");
}

static Account *account_at(PyObject *cores, Py_ssize_t index)
{
    return &((CoreObject *)PyTuple_GET_ITEM(cores, index))->core.account;
}

static PyObject *measure(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *whole;
    PyObject *parts;
    Census census = {0};
    uint64_t counts[COUNTERS], paused_bytes = 0;

    if (!PyArg_ParseTuple(arguments, "O!O&", types.core, &whole, convert_cores, &parts))
        return NULL;
    runtime_lock();
    Totals totals = core_totals(&whole->core);
    memcpy(counts, whole->core.counts, sizeof counts);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parts); i++) {
        const Account *part = account_at(parts, i);
        paused_bytes += core_paused_bytes(core_of(part));
        if (!part->paused_parent)
            heap_census(part, &census);
    }
    runtime_unlock();

    const struct {
        const char *name;
        uint64_t value;
    } figures[] = {
        {"reserved_bytes", heap_reserved(&totals)},
        {"allocated_bytes", totals.bytes[USE_ALLOCATED]},
        {"cached_bytes", totals.bytes[USE_CACHED]},
        {"pending_bytes", totals.bytes[USE_PENDING]},
        {"graph_bytes", totals.bytes[USE_GRAPH]},
        {"paused_bytes", paused_bytes},
        {"requested_bytes", totals.requested - totals.live_blocks * whole->core.red_zones},
        {"fragmented_bytes", census.fragmented_bytes},
        {"fragments", census.fragments},
        {"free_blocks", census.free_blocks},
        {"largest_free_bytes", census.largest_free},
        {"peak_allocated_bytes", totals.peak_allocated},
        {"peak_reserved_bytes", totals.peak_reserved},
        {"allocations", totals.live_blocks},
        {"segments", census.segments},
        {"hits", totals.served - counts[COUNT_MISSES]},
        {"misses", counts[COUNT_MISSES]},
        {"device_allocs", counts[COUNT_DEVICE_ALLOCS]},
        {"device_frees", counts[COUNT_DEVICE_FREES]},
        {"retries", counts[COUNT_RETRIES]},
        {"ooms", counts[COUNT_OOMS]},
        {"skipped_empty_cache", counts[COUNT_SKIPPED_EMPTY_CACHE]},
        {"waits", counts[COUNT_WAITS]},
        {"wait_nanoseconds", counts[COUNT_WAIT_NANOSECONDS]},
    };
    PyObject *result = PyDict_New();
    for (size_t i = 0; result && i < Py_ARRAY_LENGTH(figures); i++) {
        PyObject *value = PyLong_FromUnsignedLong(figures[i].value);
        if (!value || PyDict_SetItemString(result, figures[i].name, value) < 0)
            Py_CLEAR(result);
        Py_XDECREF(value);
    }
    return result;
}

typedef struct {
    Rows segments, blocks, events;
    Vector stacks; /* retained, and named in the rows by their addresses */
} Dump;

static int64_t keep_stack(Dump *dump, Stack *stack)
{
    Stack **slot = stack ? vector_push(&dump->stacks, sizeof *slot) : NULL;

    if (slot)
        *slot = stack_retain(stack);
    dump->blocks.failed |= stack && !slot;
    return (intptr_t)stack;
}

static void copy_segment(Dump *dump, Py_ssize_t owner, const Segment *segment)
{
    ADD_ROW(&dump->segments, owner, segment->serial, segment->address, segment->size_class,
            segment->pages != NULL, SEGMENT_OBJECT(segment)->stream);
    for (const Block *block = segment->first; block; block = block->next) {
        bool busy = block->state != BLOCK_FREE;
        ADD_ROW(&dump->blocks, segment->serial, block->offset, block->size, block->state,
                block->arena->kind, arena_key(block->arena),
                busy ? block->requested - core_of(segment->account)->red_zones : 0,
                keep_stack(dump, busy ? block->stack : NULL), block->arena->capture);
    }
}

static void copy_events(Dump *dump, size_t since)
{
    for (size_t i = Py_MAX(since, history_oldest()); i < history.written; i++) {
        const Event *event = &history.events[i % history.capacity];
        ADD_ROW(&dump->events, event->action, event->device, event->pool_id, event->address,
                event->size, event->stream, event->time_us, keep_stack(dump, event->stack),
                event->capture);
    }
}

/* Converts each distinct stack once, keyed by its address, and consumes the vector. */
static PyObject *stacks_to_dict(Vector *stacks)
{
    PyObject *dict = PyDict_New();

    for (size_t i = 0; i < stacks->count; i++) {
        Stack *stack = ((Stack **)stacks->items)[i];
        PyObject *key = dict ? PyLong_FromVoidPtr(stack) : NULL, *origin = NULL;
        if (!key || (!PyDict_Contains(dict, key) &&
                     (!(origin = stack_to_tuple(stack)) || PyDict_SetItem(dict, key, origin) < 0)))
            Py_CLEAR(dict);
        Py_XDECREF(key);
        Py_XDECREF(origin);
        stack_drop(stack);
    }
    host_free(stacks->items);
    return dict;
}

static PyObject *dump(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *cores;
    int with_events;
    size_t since = 0;
    Dump dump = {0};

    if (!PyArg_ParseTuple(arguments, "O&p|k", convert_cores, &cores, &with_events, &since))
        return NULL;
    runtime_lock();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cores); i++)
        for (Segment *segment = account_at(cores, i)->segments; segment; segment = segment->next)
            if (!segment->account->paused_parent)
                copy_segment(&dump, i, segment);
    if (with_events)
        copy_events(&dump, since);
    size_t dropped = history_oldest() - history.started;
    runtime_unlock();
    return Py_BuildValue("NNNNk", rows_to_list(&dump.segments, 6), rows_to_list(&dump.blocks, 9),
                         rows_to_list(&dump.events, 9), stacks_to_dict(&dump.stacks), dropped);
}

static void log_with_note(Event event, PyObject *note)
{
    event.stack = stack_with_note(note);
    runtime_lock();
    history_append(event);
    stack_release(event.stack);
    runtime_unlock();
    stacks_collect();
}

static PyObject *log_failure(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;
    Event event = {.action = ACTION_OOM};
    PyObject *note;
    int counts;

    if (!PyArg_ParseTuple(arguments, "O!kklkOp", types.core, &owner, &event.address, &event.size,
                          &event.stream, &event.capture, &note, &counts))
        return NULL;
    event.device = owner->core.device;
    event.pool_id = owner->core.pool_id;
    runtime_lock();
    core_count(&owner->core.account, COUNT_OOMS, counts);
    runtime_unlock();
    log_with_note(event, note);
    Py_RETURN_NONE;
}

static PyObject *log_note(PyObject *UNUSED(module), PyObject *note)
{
    log_with_note((Event){.action = ACTION_NOTE}, note);
    Py_RETURN_NONE;
}

static PyObject *begin_period(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    runtime_lock();
    size_t position = history.period = history.written;
    runtime_unlock();
    return PyLong_FromSize_t(position);
}

static void tally_destroy(PyObject *handle)
{
    Tally *tally = PyCapsule_GetPointer(handle, "tally");

    runtime_lock();
    history_remove_tally(tally);
    runtime_unlock();
    host_free(tally);
}

static PyObject *open_tally(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;

    if (!PyArg_ParseTuple(arguments, "O!", types.core, &owner))
        return NULL;
    Tally *tally = host_allocate(1, sizeof *tally);
    PyObject *handle = tally ? PyCapsule_New(tally, "tally", tally_destroy) : PyErr_NoMemory();
    if (!handle) {
        host_free(tally);
        return NULL;
    }
    runtime_lock();
    history.period = history.written;
    *tally = (Tally){owner->core.device, owner->core.pool_id, thread_serial(), history.period,
                     .next = history.tallies};
    history.tallies = tally;
    runtime_unlock();
    return handle;
}

static PyObject *read_tally(PyObject *UNUSED(module), PyObject *handle)
{
    Tally *tally = PyCapsule_GetPointer(handle, "tally");

    if (!tally)
        return NULL;
    runtime_lock();
    Tally copy = *tally;
    runtime_unlock();
    return Py_BuildValue("kkk", copy.peak, copy.bytes, copy.allocations);
}

static PyObject *set_traced(PyObject *UNUSED(module), PyObject *flag)
{
    runtime_lock();
    STORE(history.is_traced, flag == Py_True);
    history.freed.count = 0;
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *take_freed(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    runtime_lock();
    Vector freed = history.freed;
    history.freed = (Vector){0};
    runtime_unlock();

    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < freed.count; i++)
        if (!list_append_new(list, PyLong_FromUnsignedLong(((uint64_t *)freed.items)[i])))
            Py_CLEAR(list);
    host_free(freed.items);
    return list;
}

/* Lists a type's instances. This is in C because no other thread may run while the collector's list
 * is alive: a tuple that such a thread is building would have a second reference, and fail to
 * grow. */
static PyObject *instances(PyObject *UNUSED(module), PyObject *arguments)
{
    PyTypeObject *kind;

    if (!PyArg_ParseTuple(arguments, "O!", &PyType_Type, &kind))
        return NULL;
    PyObject *gc = PyImport_ImportModule("gc");
    PyObject *all = gc ? PyObject_CallMethod(gc, "get_objects", NULL) : NULL;
    PyObject *found = all ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; found && i < PyList_Size(all); i++) {
        PyObject *each = PyList_GetItem(all, i);
        if (PyObject_TypeCheck(each, kind) && PyList_Append(found, each) < 0)
            Py_CLEAR(found);
    }
    Py_XDECREF(all);
    Py_XDECREF(gc);
    return found;
}

PyMethodDef inspect_functions[] = {
    {"instances", instances, METH_VARARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {"dump", dump, METH_VARARGS, NULL},
    {"log_failure", log_failure, METH_VARARGS, NULL},
    {"log_note", log_note, METH_O, NULL},
    {"begin_period", begin_period, METH_NOARGS, NULL},
    {"open_tally", open_tally, METH_VARARGS, NULL},
    {"read_tally", read_tally, METH_O, NULL},
    {"set_traced", set_traced, METH_O, NULL},
    {"take_freed", take_freed, METH_NOARGS, NULL},
    {NULL},
};
