/* A block that the program has dropped, and that a stream or a graph may still be using.
 *
 * If its handle is lost, to an interrupt or for want of host memory, the block is stranded rather
 * than freed: `Account.salvage` finds it again once that is safe.
 */
#include "core.h"

typedef struct {
    PyObject_HEAD
    Block *block;
    unsigned long long capture;
} ParkedObject;

static void park(Block *block, BlockState state)
{
    core_lock();
    heap_park(&core.heap, block, state);
    core_unlock();
}

void parked_hand_over(Block *block)
{
    PyObject *type, *value, *traceback, *streams = block->streams;
    PyObject *owner = ACCOUNT_OBJECT(block->segment->account)->owner;

    if (!python_reachable()) {
        park(block, BLOCK_STRANDED); /* and `streams` leaks, since their destructors call CUDA */
        return;
    }
    PyErr_Fetch(&type, &value, &traceback);
    ParkedObject *parked = PyObject_New(ParkedObject, core.parked_type);
    if (parked) {
        parked->block = block;
        parked->capture = block->arena->capture;
        call_from_destructor(core.on_parked, "OOO", owner, parked, streams ? streams : Py_None);
        Py_DECREF(parked);
    } else {
        park(block, BLOCK_STRANDED);
    }
    Py_XDECREF(streams);
    PyErr_Restore(type, value, traceback);
}

static void parked_dealloc(ParkedObject *self)
{
    if (self->block)
        park(self->block, BLOCK_STRANDED);
    object_free(self);
}

static PyObject *parked_set_held(ParkedObject *self, PyObject *held)
{
    core_lock();
    if (self->block)
        heap_park(&core.heap, self->block, held == Py_True ? BLOCK_HELD : BLOCK_PENDING);
    core_unlock();
    Py_RETURN_NONE;
}

static PyObject *parked_release(ParkedObject *self, PyObject *UNUSED(nothing))
{
    core_lock();
    if (self->block)
        block_return(self->block);
    self->block = NULL;
    core_unlock();
    Py_RETURN_NONE;
}

static PyMethodDef parked_methods[] = {
    {"set_held", (PyCFunction)parked_set_held, METH_O, NULL},
    {"release", (PyCFunction)parked_release, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef parked_members[] = {
    {"capture", T_ULONGLONG, offsetof(ParkedObject, capture), READONLY, NULL},
    {NULL},
};

static PyType_Slot parked_slots[] = {
    {Py_tp_dealloc, parked_dealloc},
    {Py_tp_methods, parked_methods},
    {Py_tp_members, parked_members},
    {0},
};

PyType_Spec parked_spec = {"allocator._core.Parked", sizeof(ParkedObject), 0, HANDLE_TYPE,
                           parked_slots};
