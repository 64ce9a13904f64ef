/* A block in the slow path's hands: one that it has just taken, or one whose free is deferred.
 *
 * An interrupt or a lack of host memory may drop the handle. A block that was just taken is then
 * freed. A deferred or lent block is lost rather than freed early, and `PoolCore.salvage` finds it
 * again once that is safe. */
#include "../runtime/fences.h"
#include "python.h"

Block *block_claim(PyObject *object)
{
    Block *block =
        Py_IS_TYPE(object, types.block)
            ? __atomic_exchange_n(&((BlockObject *)object)->block, NULL, __ATOMIC_ACQ_REL)
            : NULL;

    if (!block)
        PyErr_Format(PyExc_TypeError, "expected a Block that has not been handed on");
    return block;
}

static void block_dealloc(BlockObject *self)
{
    if (self->block)
        guard_tell(self->block, "abandon");
    runtime_lock();
    if (self->block)
        core_log_block(self->block, ACTION_FREE_REQUESTED, NULL);
    if (self->block && !self->is_lent)
        core_return(self->block);
    else if (self->block)
        heap_defer(&heap, self->block, BLOCK_LOST);
    deferred_lose(self->deferred);
    deferred_let_go(self->deferred);
    runtime_unlock();
    object_free(self);
}

static PyObject *block_release(BlockObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    deferred_let_go(self->deferred);
    self->deferred = NULL;
    runtime_unlock();
    Py_RETURN_NONE;
}

/* The stream is marked at once, so that the block does not wait for its later work. */
static PyObject *block_hold(BlockObject *self, PyObject *arguments)
{
    Place place;
    int may_ask;

    if (!PyArg_ParseTuple(arguments, "O&p", convert_place, &place, &may_ask))
        return NULL;
    runtime_lock();
    Stream *stream = may_ask ? stream_at(&place) : stream_find(place.device, place.stream);
    if (!stream || (stream->kind == KIND_EXTERNAL && !may_ask))
        stream = stream_get(place.device, ANY_STREAM);
    deferred_hold(self->deferred, stream, heap.now);
    if (may_ask && stream)
        fence_run(&(Fence){.scope = ASK_MARK, .device = place.device, .own = stream});
    runtime_unlock();
    Py_RETURN_NONE;
}

PyObject *record_use_and_unlock(Block *block, Place place, PyObject *keeper)
{
    int added = block ? block_record_use(block, place, keeper) : 0;

    if (added > 0)
        Py_INCREF(keeper);
    runtime_unlock();
    return added < 0 ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *block_record(BlockObject *self, PyObject *argument)
{
    Place place;

    if (!convert_place(argument, &place))
        return NULL;
    runtime_lock();
    return record_use_and_unlock(self->block, place, Py_None);
}

/* Consumes the uses, and the references to their keepers. */
static PyObject *uses_to_list(StreamUse *use)
{
    PyObject *list = PyList_New(0);

    for (StreamUse *next; use; use = next) {
        PyObject *keeper = use->keeper ? use->keeper : Py_None;
        if (list && !list_append_new(list, Py_BuildValue("NO", place_to_tuple(use->place), keeper)))
            Py_CLEAR(list);
        Py_XDECREF(use->keeper);
        next = use->next;
        host_free(use);
    }
    return list;
}

static PyObject *block_lend(BlockObject *self, PyObject *UNUSED(nothing))
{
    self->is_lent = true;
    return Py_NewRef(self);
}

static PyObject *block_get_address(BlockObject *self, void *UNUSED(closure))
{
    return PyLong_FromUnsignedLong(self->block ? array_in(self->block).offset : 0);
}

static PyGetSetDef block_properties[] = {{"address", (getter)block_get_address, NULL, NULL, NULL},
                                         {NULL}};

static PyMethodDef block_methods[] = {
    {"hold", (PyCFunction)block_hold, METH_VARARGS, NULL},
    {"record_use", (PyCFunction)block_record, METH_O, NULL},
    {"lend", (PyCFunction)block_lend, METH_NOARGS, NULL},
    {"release", (PyCFunction)block_release, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot block_slots[] = {
    {Py_tp_dealloc, block_dealloc},
    {Py_tp_methods, block_methods},
    {Py_tp_getset, block_properties},
    {0},
};

PyType_Spec block_spec = {"allocator._core.Block", sizeof(BlockObject), 0,
                          FINAL_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, block_slots};

static PyObject *next_deferred_free(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    BlockObject *handle = (BlockObject *)PyType_GenericAlloc(types.block, 0);
    DeferredFree entry;

    if (!handle)
        return NULL;
    runtime_lock();
    handle->deferred = deferred_pop(&entry) ? entry.deferred : NULL;
    const Block *block = handle->deferred ? handle->deferred->block : NULL;
    uint64_t own_capture = block ? block->arena->capture : 0;
    StreamUse *uses = block ? block->streams : NULL;
    runtime_unlock();
    if (block)
        return Py_BuildValue("NkNliN", handle, own_capture, place_to_tuple(entry.place),
                             entry.thread, entry.abandoned, uses_to_list(uses));
    Py_DECREF(handle);
    Py_RETURN_NONE;
}

static void note_if_allocated(Block *block, uint64_t UNUSED(address), void *found)
{
    Block **innermost = found;

    if (block->state == BLOCK_ALLOCATED && (!*innermost || block->size < (*innermost)->size))
        *innermost = block;
}

static PyObject *record_use_at(PyObject *UNUSED(module), PyObject *arguments)
{
    uint64_t address;
    Place place;
    PyObject *keeper;
    Block *block = NULL;

    if (!PyArg_ParseTuple(arguments, "kO&O", &address, convert_place, &place, &keeper))
        return NULL;
    runtime_lock();
    heap_visit_addresses(&heap, &address, 1, note_if_allocated, &block);
    return record_use_and_unlock(block, place, keeper);
}

static PyObject *pool_id_at(PyObject *UNUSED(module), PyObject *argument)
{
    uint64_t address;
    Block *block = NULL;

    if (!PyArg_Parse(argument, "k", &address))
        return NULL;
    runtime_lock();
    heap_visit_addresses(&heap, &address, 1, note_if_allocated, &block);
    uint32_t id = block ? core_of(block->segment->account)->pool_id : 0;
    runtime_unlock();
    return PyLong_FromUnsignedLong(id);
}

static PyObject *get_net_freed(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    return PyLong_FromLong(net_freed);
}

PyMethodDef block_functions[] = {
    {"net_freed", get_net_freed, METH_NOARGS, NULL},
    {"pool_id_at", pool_id_at, METH_O, NULL},
    {"next_deferred_free", next_deferred_free, METH_NOARGS, NULL},
    {"record_use_at", record_use_at, METH_VARARGS, NULL},
    {NULL},
};
