/* Python's handle on an arena. */
#include "python.h"

PyObject *arena_wrap(CoreObject *owner, Arena *arena)
{
    ArenaObject *self = arena ? PyObject_New(ArenaObject, types.arena) : NULL;

    if (!self) {
        runtime_lock();
        arena_release(&heap, arena);
        runtime_unlock();
        return PyErr_NoMemory();
    }
    self->owner = (CoreObject *)Py_NewRef(owner);
    self->arena = arena;
    return (PyObject *)self;
}

static PyObject *arena_object_new(PyTypeObject *UNUSED(type), PyObject *arguments,
                                  PyObject *UNUSED(names))
{
    CoreObject *owner;
    int kind;
    Place place = {0};

    if (!PyArg_ParseTuple(arguments, "O!i|O&", types.core, &owner, &kind, convert_place, &place))
        return NULL;
    if (kind < ARENA_STREAM || kind > ARENA_TRANSIT)
        return PyErr_Format(PyExc_ValueError, "no kind of arena is numbered %d", kind);
    bool has_stream = PyTuple_GET_SIZE(arguments) > 2;
    runtime_lock();
    Stream *stream = has_stream ? stream_get(place.device, place.stream) : NULL;
    Arena *arena = stream || !has_stream
                       ? arena_new(&heap, &owner->core.account, kind, stream, place.capture)
                       : NULL;
    runtime_unlock();
    return arena_wrap(owner, arena);
}

static void arena_dealloc(ArenaObject *self)
{
    runtime_lock();
    arena_release(&heap, self->arena);
    runtime_unlock();
    Py_DECREF(self->owner);
    object_free(self);
}

/* Records the allocation, releases the caller's lock, and returns the handle, or None if it has no
 * block. */
static PyObject *hand_out(BlockObject *handle, HeapStatus status, Stack *stack, bool missed)
{
    if (core_record_take(handle->block, this_thread, stack, false))
        core_count(handle->block->arena->account, COUNT_MISSES, missed);
    runtime_unlock();
    if (handle->block)
        return (PyObject *)handle;
    Py_DECREF(handle);
    return status == HEAP_NO_HOST_MEMORY ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *arena_take(ArenaObject *self, PyObject *arguments)
{
    Want want = {0};
    Filter filter;
    int missed;
    BlockObject *handle;

    if (!PyArg_ParseTuple(arguments, "O&pbkO&p", convert_size, &want.size, &want.size_class,
                          &want.limit_waste, &want.effort, convert_filter, &filter, &missed) ||
        !(handle = (BlockObject *)PyType_GenericAlloc(types.block, 0)))
        return NULL;
    Stack *stack = stack_of_caller();
    runtime_lock();
    handle->block = heap_take(&heap, self->arena, want.size_class, want.size, want.limit_waste);
    filter.blocks.own = self->arena;
    HeapStatus status =
        handle->block ? HEAP_OK : reuse_any(self->arena, want, filter, &handle->block);
    return hand_out(handle, status, stack, missed);
}

static PyObject *arena_take_at(ArenaObject *self, PyObject *arguments)
{
    SegmentObject *where;
    uint64_t offset, size;
    Filter filter;
    int missed;
    BlockObject *handle;

    if (!PyArg_ParseTuple(arguments, "O!kO&O&p", types.segment, &where, &offset, convert_size,
                          &size, convert_filter, &filter, &missed) ||
        !(handle = (BlockObject *)PyType_GenericAlloc(types.block, 0)))
        return NULL;
    Stack *stack = stack_of_caller();
    runtime_lock();
    filter.blocks.own = self->arena;
    HeapStatus status = heap_take_at(&heap, self->arena, &where->segment, offset, size,
                                     &filter.blocks, &handle->block);
    return hand_out(handle, status, stack, missed);
}

static PyObject *arena_retire_into(ArenaObject *self, PyObject *argument)
{
    ArenaObject *heir = (ArenaObject *)argument;

    if (!Py_IS_TYPE(argument, types.arena) || heir->owner != self->owner)
        return PyErr_Format(PyExc_ValueError, "an arena's heir is an arena of the same pool");
    runtime_lock();
    if (!self->arena->successor && arena_heir(heir->arena) != self->arena)
        arena_retire(&heap, self->arena, arena_heir(heir->arena));
    runtime_unlock();
    Py_RETURN_NONE;
}

static void add_free_block(const Block *block, void *rows)
{
    ADD_ROW(rows, block_address(block), block->size, block->freed_at);
}

static PyObject *arena_free_blocks(ArenaObject *self, PyObject *UNUSED(nothing))
{
    Rows rows = {0};

    runtime_lock();
    if (!self->arena->successor)
        arena_visit_free(self->arena, add_free_block, &rows);
    runtime_unlock();
    return rows_to_list(&rows, 3);
}

static void find_own_block(Block *block, uint64_t UNUSED(address), void *context)
{
    Block *found = context;

    if (block->arena == found->arena)
        *found = *block;
}

static PyObject *arena_give(ArenaObject *self, PyObject *arguments)
{
    uint64_t address, size;
    ArenaObject *taker;
    Block found = {.arena = self->arena};
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "kkO!", &address, &size, types.arena, &taker))
        return NULL;
    runtime_lock();
    heap_visit_addresses(&heap, &address, 1, find_own_block, &found);
    if (found.segment)
        status = heap_assign(&heap, found.segment, (Range){address - found.segment->address, size},
                             arena_heir(taker->arena), &(BlockFilter){.own = self->arena});
    runtime_unlock();
    return status_to_bool(status);
}

static PyObject *arena_has_passed(ArenaObject *self, PyObject *arguments)
{
    Epoch born, freed_at;

    if (!PyArg_ParseTuple(arguments, "kk", &born, &freed_at))
        return NULL;
    runtime_lock();
    const Stream *stream = arena_heir(self->arena)->stream;
    bool passed = has_passed(self->owner->core.device, stream, NULL, born, freed_at);
    runtime_unlock();
    return PyBool_FromLong(passed);
}

static PyObject *arena_credit(ArenaObject *self, PyObject *argument)
{
    uint64_t size;

    if (!convert_size(argument, &size))
        return NULL;
    runtime_lock();
    uint64_t credit = core_credit(self->arena, size);
    runtime_unlock();
    return PyLong_FromUnsignedLong(credit);
}

static PyObject *arena_get_retired(ArenaObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(LOAD(self->arena->successor) != NULL);
}

static PyObject *arena_get_is_new(ArenaObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(self->arena->kind == ARENA_STREAM && !LOAD(self->arena->model));
}

static PyMethodDef arena_methods[] = {
    {"take", (PyCFunction)arena_take, METH_VARARGS, NULL},
    {"take_at", (PyCFunction)arena_take_at, METH_VARARGS, NULL},
    {"retire_into", (PyCFunction)arena_retire_into, METH_O, NULL},
    {"free_blocks", (PyCFunction)arena_free_blocks, METH_NOARGS, NULL},
    {"give", (PyCFunction)arena_give, METH_VARARGS, NULL},
    {"credit", (PyCFunction)arena_credit, METH_O, NULL},
    {"has_passed", (PyCFunction)arena_has_passed, METH_VARARGS, NULL},
    {NULL},
};

static PyGetSetDef arena_properties[] = {
    {"retired", (getter)arena_get_retired, NULL, NULL, NULL},
    {"is_new", (getter)arena_get_is_new, NULL, NULL, NULL},
    {NULL},
};

static PyType_Slot arena_slots[] = {
    {Py_tp_new, arena_object_new},
    {Py_tp_dealloc, arena_dealloc},
    {Py_tp_methods, arena_methods},
    {Py_tp_getset, arena_properties},
    {0},
};

PyType_Spec arena_spec = {"allocator._core.Arena", sizeof(ArenaObject), 0, FINAL_TYPE, arena_slots};
