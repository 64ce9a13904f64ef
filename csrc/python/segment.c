/* Python's handle on a segment. Every change checks its own conditions under the lock, so a list
 * that has gone stale can waste a call but never move memory that is in use. */
#include "python.h"

static void log_whole(SegmentObject *self, Action action, const Account *account)
{
    if (!self->expandable)
        core_log(account, action, self->segment.address, self->segment.size, self->stream, NULL);
}

static PyObject *segment_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    uint64_t address;
    uint64_t size;
    int large;
    PyObject *memory;

    if (!PyArg_ParseTuple(arguments, "kO&pO", &address, convert_size, &size, &large, &memory))
        return NULL;
    if (size % HEAP_UNIT)
        return PyErr_Format(PyExc_ValueError, "a segment's size is a multiple of 512");
    SegmentObject *self = (SegmentObject *)type->tp_alloc(type, 0);
    if (self) {
        self->memory = Py_NewRef(memory);
        self->segment = (Segment){.address = address, .size = size, .size_class = large};
    }
    return (PyObject *)self;
}

static void segment_dealloc(SegmentObject *self)
{
    Py_XDECREF(self->memory);
    object_free(self);
}

static PyObject *segment_add_to(SegmentObject *self, PyObject *arguments)
{
    ArenaObject *target;
    int untouched = false;
    uint64_t padding = 0;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "O!|pk", types.arena, &target, &untouched, &padding))
        return NULL;
    runtime_lock();
    Arena *arena = arena_heir(target->arena);
    if (!self->segment.account) {
        self->segment.padding = padding;
        status = segment_add(&heap, &self->segment, arena, untouched);
    }
    if (status == HEAP_OK) {
        core_count(arena->account, COUNT_DEVICE_ALLOCS, !self->segment.pages);
        Py_INCREF(self);
        Py_INCREF(target->owner);
        self->stream = arena_key(target->arena);
        self->expandable = self->segment.pages;
        log_whole(self, ACTION_SEGMENT_ALLOC, arena->account);
    }
    runtime_unlock();
    return status_to_bool(status);
}

static PyObject *segment_take_out(SegmentObject *self, PyObject *argument)
{
    Filter filter;

    if (!convert_filter(argument, &filter))
        return NULL;
    runtime_lock();
    Account *account = self->segment.account;
    HeapStatus status = segment_remove(&heap, &self->segment, &filter.blocks);
    PyObject *memory = self->memory;
    if (status == HEAP_OK) {
        log_whole(self, ACTION_SEGMENT_FREE, account);
        core_count(account, COUNT_DEVICE_FREES, !self->expandable);
        self->memory = NULL;
    }
    runtime_unlock();
    if (status == HEAP_OK) {
        Py_XDECREF(memory);
        Py_DECREF(CORE_OBJECT(account));
        Py_DECREF(self);
    }
    return status_to_bool(status);
}

static PyObject *segment_move_to(SegmentObject *self, PyObject *arguments)
{
    ArenaObject *target;
    Filter filter;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "O!O&", types.arena, &target, convert_filter, &filter))
        return NULL;
    runtime_lock();
    Account *before = self->segment.account;
    if (!target->arena->successor)
        status = segment_move(&heap, &self->segment, target->arena, &filter.blocks);
    if (status == HEAP_OK) {
        Py_INCREF(target->owner);
        log_whole(self, ACTION_SEGMENT_FREE, before);
        self->stream = arena_key(target->arena);
        log_whole(self, ACTION_SEGMENT_ALLOC, self->segment.account);
    }
    runtime_unlock();
    if (status == HEAP_OK)
        Py_DECREF(CORE_OBJECT(before));
    return status_to_bool(status);
}

static PyObject *segment_assign(SegmentObject *self, PyObject *arguments)
{
    Range range;
    ArenaObject *target;
    Filter filter;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "kO&O!O&", &range.offset, convert_size, &range.size,
                          types.arena, &target, convert_filter, &filter))
        return NULL;
    if ((range.offset | range.size) % HEAP_UNIT || range.offset > HEAP_SIZE_MAX)
        return PyErr_Format(PyExc_ValueError, "a range starts and ends on multiples of 512");
    runtime_lock();
    if (self->segment.account == &target->owner->core.account)
        status =
            heap_assign(&heap, &self->segment, range, arena_heir(target->arena), &filter.blocks);
    runtime_unlock();
    return status_to_bool(status);
}

static PyObject *segment_get_in_heap(SegmentObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(LOAD(self->segment.account) != NULL);
}

static PyGetSetDef segment_properties[] = {
    {"in_heap", (getter)segment_get_in_heap, NULL, NULL, NULL}, {NULL}};

static PyMethodDef segment_methods[] = {
    {"add_to", (PyCFunction)segment_add_to, METH_VARARGS, NULL},
    {"remove", (PyCFunction)segment_take_out, METH_O, NULL},
    {"move_to", (PyCFunction)segment_move_to, METH_VARARGS, NULL},
    {"assign", (PyCFunction)segment_assign, METH_VARARGS, NULL},
    {NULL},
};

static PyMemberDef segment_members[] = {
    {"address", T_ULONGLONG, offsetof(SegmentObject, segment.address), READONLY, NULL},
    {"size", T_ULONGLONG, offsetof(SegmentObject, segment.size), READONLY, NULL},
    {"serial", T_UINT, offsetof(SegmentObject, segment.serial), READONLY, NULL},
    {"large", T_BOOL, offsetof(SegmentObject, segment.size_class), READONLY, NULL},
    {"memory", T_OBJECT, offsetof(SegmentObject, memory), READONLY, NULL},
    {NULL},
};

static PyType_Slot segment_slots[] = {
    {Py_tp_new, segment_new},         {Py_tp_dealloc, segment_dealloc},
    {Py_tp_methods, segment_methods}, {Py_tp_getset, segment_properties},
    {Py_tp_members, segment_members}, {0},
};

PyType_Spec segment_spec = {"allocator._core.Segment", sizeof(SegmentObject), 0, FINAL_TYPE,
                            segment_slots};
