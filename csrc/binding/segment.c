/* Python's handle on a segment. Every change checks its own conditions under the lock, so a list
 * that has gone stale can waste a call but never move memory that is in use. */
#include "core.h"

static PyObject *status_to_bool(HeapStatus status)
{
    return status == HEAP_NO_HOST_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == HEAP_OK);
}

static void log_range(SegmentObject *self, Action action, const Account *account, uint64_t offset,
                      uint64_t size)
{
    log_event(action, account, self->segment.address + offset, size, self->stream, NULL);
}

static void log_whole(SegmentObject *self, Action action, const Account *account)
{
    if (!self->expandable)
        log_range(self, action, account, 0, self->segment.size);
}

static PyObject *segment_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    unsigned long long address;
    uint64_t size;
    int large;
    PyObject *memory;

    if (!PyArg_ParseTuple(arguments, "KO&pO", &address, convert_size, &size, &large, &memory))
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
    ArenaObject *owner;
    int untouched = false;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "O!|p", core.arena_type, &owner, &untouched))
        return NULL;
    core_lock();
    Arena *arena = owner->arena;
    while (arena->successor)
        arena = arena->successor;
    if (!self->segment.account)
        status = segment_add(&core.heap, &self->segment, arena, untouched);
    if (status == HEAP_OK) {
        Py_INCREF(self);
        Py_INCREF(owner->account);
        self->stream = owner->arena->stream;
        self->expandable = arena->kind == ARENA_UNMAPPED;
        log_whole(self, ACTION_SEGMENT_ALLOC, arena->account);
    }
    core_unlock();
    return status_to_bool(status);
}

static PyObject *segment_take_out(SegmentObject *self, PyObject *argument)
{
    Reach reach;

    if (!convert_reach(argument, &reach))
        return NULL;
    core_lock();
    Account *account = self->segment.account;
    HeapStatus status = segment_remove(&core.heap, &self->segment, &reach);
    PyObject *memory = self->memory;
    if (status == HEAP_OK) {
        log_whole(self, ACTION_SEGMENT_FREE, account);
        self->memory = NULL;
    }
    core_unlock();
    if (status == HEAP_OK) {
        Py_XDECREF(memory);
        Py_DECREF(ACCOUNT_OBJECT(account));
        Py_DECREF(self);
    }
    return status_to_bool(status);
}

static PyObject *segment_move_to(SegmentObject *self, PyObject *arguments)
{
    ArenaObject *owner;
    Reach reach;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "O!O&", core.arena_type, &owner, convert_reach, &reach))
        return NULL;
    core_lock();
    Account *before = self->segment.account;
    if (!owner->arena->successor && !self->expandable)
        status = segment_move(&core.heap, &self->segment, owner->arena, &reach);
    if (status == HEAP_OK) {
        Py_INCREF(owner->account);
        log_whole(self, ACTION_SEGMENT_FREE, before);
        self->stream = owner->arena->stream;
        log_whole(self, ACTION_SEGMENT_ALLOC, self->segment.account);
    }
    core_unlock();
    if (status == HEAP_OK)
        Py_DECREF(ACCOUNT_OBJECT(before));
    return status_to_bool(status);
}

static PyObject *segment_assign(SegmentObject *self, PyObject *arguments)
{
    unsigned long long offset;
    uint64_t size;
    ArenaObject *owner;
    Reach reach;
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "KO&O!O&", &offset, convert_size, &size, core.arena_type,
                          &owner, convert_reach, &reach))
        return NULL;
    if ((offset | size) % HEAP_UNIT || offset > HEAP_SIZE_MAX)
        return PyErr_Format(PyExc_ValueError, "a range starts and ends on multiples of 512");

    Account *account = &owner->account->account;
    core_lock();
    uint64_t reserved = heap_reserved(&account->totals);
    if (self->segment.account == account && !owner->arena->successor)
        status = heap_assign(&core.heap, &self->segment, offset, size, owner->arena, &reach);
    if (heap_reserved(&account->totals) > reserved)
        log_range(self, ACTION_SEGMENT_MAP, account, offset, size);
    if (heap_reserved(&account->totals) < reserved)
        log_range(self, ACTION_SEGMENT_UNMAP, account, offset, size);
    core_unlock();
    return status_to_bool(status);
}

typedef struct {
    const Segment *segment;
    uint64_t min_size;
    PyObject *runs;
} RunListing;

static bool list_run(Run run, void *context)
{
    RunListing *listing = context;
    const Block *block = run.first;

    if (block->segment != listing->segment || run.size < listing->min_size)
        return true;
    PyObject *pieces = PyList_New(0);
    for (uint64_t left = run.size; pieces && left; left -= block->size, block = block->next) {
        PyObject *mapped = block->arena->kind == ARENA_UNMAPPED ? Py_False : Py_True;
        if (!list_append_new(pieces, Py_BuildValue("KKO", (unsigned long long)block->offset,
                                                   (unsigned long long)block->size, mapped)))
            Py_CLEAR(pieces);
    }
    return list_append_new(listing->runs, pieces);
}

static PyObject *segment_runs(SegmentObject *self, PyObject *arguments)
{
    RunListing listing = {.segment = &self->segment};
    Reach reach;

    if (!PyArg_ParseTuple(arguments, "O&O&", convert_size, &listing.min_size, convert_reach,
                          &reach) ||
        !(listing.runs = PyList_New(0)))
        return NULL;
    int token = core_lock_for_listing();
    bool listed = !self->segment.account ||
                  heap_visit_runs(&core.heap, self->segment.account, self->segment.size_class,
                                  &reach, list_run, &listing);
    core_unlock_after_listing(token);
    if (!listed)
        Py_CLEAR(listing.runs);
    return listing.runs;
}

static PyMethodDef segment_methods[] = {
    {"add_to", (PyCFunction)segment_add_to, METH_VARARGS, NULL},
    {"remove", (PyCFunction)segment_take_out, METH_O, NULL},
    {"move_to", (PyCFunction)segment_move_to, METH_VARARGS, NULL},
    {"assign", (PyCFunction)segment_assign, METH_VARARGS, NULL},
    {"runs", (PyCFunction)segment_runs, METH_VARARGS, NULL},
    {NULL},
};

static PyMemberDef segment_members[] = {
    {"address", T_ULONGLONG, offsetof(SegmentObject, segment.address), READONLY, NULL},
    {"size", T_ULONGLONG, offsetof(SegmentObject, segment.size), READONLY, NULL},
    {"serial", T_UINT, offsetof(SegmentObject, segment.serial), READONLY, NULL},
    {"large", T_BOOL, offsetof(SegmentObject, segment.size_class), READONLY, NULL},
    {"splittable", T_BOOL, offsetof(SegmentObject, segment.splittable), 0, NULL},
    {"expandable", T_BOOL, offsetof(SegmentObject, expandable), READONLY, NULL},
    {"memory", T_OBJECT, offsetof(SegmentObject, memory), READONLY, NULL},
    {NULL},
};

static PyType_Slot segment_slots[] = {
    {Py_tp_new, segment_new},
    {Py_tp_dealloc, segment_dealloc},
    {Py_tp_methods, segment_methods},
    {Py_tp_members, segment_members},
    {0},
};

PyType_Spec segment_spec = {"allocator._core.Segment", sizeof(SegmentObject), 0, FINAL_TYPE,
                            segment_slots};
