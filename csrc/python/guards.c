/* What debug mode needs of a block. The rest of it is in allocator/_debug.
 *
 * A guarded block has a red zone at each end. Its guard, a Python object, is the keeper of its
 * oldest use, so that its free takes the slow path and no hit or ordinary free has to ask.
 */
#include "../runtime/fences.h"
#include "python.h"

PyObject *guard_of(const Block *block)
{
    const StreamUse *use = block ? block->streams : NULL;

    while (use && use->next)
        use = use->next;
    return use && use->place.device == HOST ? use->keeper : NULL;
}

Range array_in(const Block *block)
{
    runtime_lock();
    Range array = guard_of(block)
                      ? (Range){block_address(block) + RED_ZONE, block->requested - 2 * RED_ZONE}
                      : (Range){block_address(block), block->size};
    runtime_unlock();
    return array;
}

void guard_tell(const Block *block, const char *method)
{
    PyObject *type, *value, *traceback;

    runtime_lock();
    PyObject *guard = guard_of(block);
    runtime_unlock();
    if (!guard || !python_reachable())
        return;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallMethod(guard, method, NULL);
    if (!result)
        PyErr_WriteUnraisable(guard);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

static PyObject *set_guard(PyObject *UNUSED(module), PyObject *arguments)
{
    BlockObject *handle;
    PyObject *guard;

    if (!PyArg_ParseTuple(arguments, "O!O", types.block, &handle, &guard))
        return NULL;
    runtime_lock();
    Block *block = handle->block;
    bool is_set = block && block_record_use(block, (Place){HOST, NO_STREAM, 1}, guard) > 0;
    bool is_graphs = block && block->arena->kind == ARENA_GRAPH;
    if (is_set)
        Py_INCREF(guard);
    runtime_unlock();
    return is_set ? PyBool_FromLong(is_graphs) : PyErr_NoMemory();
}

/* Lists the streams that the block has yet to pass, by tier 2 of reuse.h. A stream that has ended
 * has no handle left, so it is listed as ANY_STREAM. */
static void add_busy_streams(Rows *rows, const Block *block)
{
    const Arena *arena = block->arena;
    const Stream *own = arena->stream;
    bool has_crossed = arena->crossed == arena || arena->successor;

    if (own && own->key != NO_STREAM && block->freed_at > own->done)
        ADD_ROW(rows, own->device, own->kind == KIND_ENDED ? ANY_STREAM : own->key);
    for (Link *link = active_streams.next; has_crossed && link != &active_streams;
         link = link->next) {
        const Stream *stream = OWNER_OF(Stream, active, link);
        if (stream != own && stream->touched_at >= block->born &&
            stream_busy_within(stream, block->born, block->freed_at))
            ADD_ROW(rows, stream->device, stream->kind == KIND_ENDED ? ANY_STREAM : stream->key);
    }
}

static PyObject *users_of(PyObject *UNUSED(module), PyObject *arguments)
{
    BlockObject *handle;
    Rows rows = {0};

    if (!PyArg_ParseTuple(arguments, "O!", types.block, &handle))
        return NULL;
    runtime_lock();
    const Block *block = handle->deferred ? handle->deferred->block : NULL;
    bool is_held = !block || block->graphs || handle->deferred->holds > 1;
    bool is_synced = block && block->freed_at <= synced_epochs[device_of(block)];
    bool is_exported = block && block->exported && !is_synced;
    if (block && !is_synced)
        add_busy_streams(&rows, block);
    runtime_unlock();
    return Py_BuildValue("NNN", PyBool_FromLong(is_held), PyBool_FromLong(is_exported),
                         rows_to_list(&rows, 2));
}

static void exit_with_failure(void)
{
    exit(EXIT_FAILURE);
}

/* Python ignores what its exit handlers raise, and leaving from one would lose unflushed files. */
static PyObject *fail_at_exit(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    if (Py_AtExit(exit_with_failure))
        return PyErr_Format(PyExc_RuntimeError, "Python has no room for another exit function");
    Py_RETURN_NONE;
}

PyMethodDef guard_functions[] = {
    {"set_guard", set_guard, METH_VARARGS, NULL},
    {"users_of", users_of, METH_VARARGS, NULL},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {NULL},
};
