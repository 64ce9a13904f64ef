/* Python's handle on an arena. */
#include "core.h"

static PyObject *arena_object_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"account", "kind", "stream", "capture", "foreign", "stream_id", NULL};
    AccountObject *account;
    int kind, foreign = false;
    long long stream = 0;
    unsigned long long capture = 0, stream_id = 0;

    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!i|LKpK", names, core.account_type,
                                     &account, &kind, &stream, &capture, &foreign, &stream_id))
        return NULL;
    if (kind < ARENA_STREAM || kind > ARENA_UNMAPPED)
        return PyErr_Format(PyExc_ValueError, "no kind of arena is numbered %d", kind);
    ArenaObject *self = (ArenaObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->account = (AccountObject *)Py_NewRef(account);
    self->stream_id = stream_id;
    core_lock();
    self->arena = arena_new(&core.heap, &account->account, kind, stream, capture, foreign);
    core_unlock();
    if (self->arena)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void arena_dealloc(ArenaObject *self)
{
    core_lock();
    arena_release(&core.heap, self->arena);
    core_unlock();
    Py_DECREF(self->account);
    object_free(self);
}

static PyObject *arena_take(ArenaObject *self, PyObject *arguments)
{
    uint64_t size;
    int large, thrifty, missed;

    if (!PyArg_ParseTuple(arguments, "O&ppp", convert_size, &size, &large, &thrifty, &missed))
        return NULL;
    if (!cupy_driver_bound())
        return PyErr_Format(PyExc_RuntimeError, "the allocator is not bound to CuPy");

    PyObject *pointer = block_allocate(self, large, size, thrifty, missed);
    if (pointer || PyErr_Occurred())
        return pointer;
    core_lock();
    bool out_of_nodes = !core.heap.spare_count && heap_best_fit(self->arena, large, size);
    core_unlock();
    return out_of_nodes && !thrifty ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *arena_best_fit(ArenaObject *self, PyObject *arguments)
{
    uint64_t size;
    int large;

    if (!PyArg_ParseTuple(arguments, "O&p", convert_size, &size, &large))
        return NULL;
    core_lock();
    Block *block = heap_best_fit(self->arena, large, size);
    PyObject *segment = Py_NewRef(block ? (PyObject *)SEGMENT_OBJECT(block->segment) : Py_None);
    core_unlock();
    return segment;
}

static PyObject *arena_retire_into(ArenaObject *self, PyObject *argument)
{
    ArenaObject *heir = (ArenaObject *)argument;

    if (!Py_IS_TYPE(argument, core.arena_type) || heir->account != self->account)
        return PyErr_Format(PyExc_ValueError, "an arena's heir is an arena of the same account");
    core_lock();
    Arena *successor = heir->arena;
    while (successor->successor)
        successor = successor->successor;
    if (!self->arena->successor && successor != self->arena)
        arena_retire(&core.heap, self->arena, successor);
    core_unlock();
    Py_RETURN_NONE;
}

static PyObject *arena_get_retired(ArenaObject *self, void *UNUSED(closure))
{
    core_lock();
    bool retired = self->arena->successor;
    core_unlock();
    return PyBool_FromLong(retired);
}

static PyMethodDef arena_methods[] = {
    {"take", (PyCFunction)arena_take, METH_VARARGS, NULL},
    {"best_fit", (PyCFunction)arena_best_fit, METH_VARARGS, NULL},
    {"retire_into", (PyCFunction)arena_retire_into, METH_O, NULL},
    {NULL},
};

static PyGetSetDef arena_properties[] = {
    {"retired", (getter)arena_get_retired, NULL, NULL, NULL},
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

/* Arguments that the handles share */

int convert_size(PyObject *number, void *result)
{
    uint64_t size = *(uint64_t *)result = PyLong_AsUnsignedLongLong(number);

    if (!PyErr_Occurred() && (size == 0 || size > HEAP_SIZE_MAX))
        PyErr_Format(PyExc_ValueError, "the heap has no use for a size of %R", number);
    return !PyErr_Occurred();
}

static int convert_optional_arena(PyObject *object, void *result)
{
    if (object != Py_None && !Py_IS_TYPE(object, core.arena_type)) {
        PyErr_Format(PyExc_TypeError, "expected an Arena or None, not %R", object);
        return false;
    }
    *(Arena **)result = object == Py_None ? NULL : ((ArenaObject *)object)->arena;
    return true;
}

int convert_reach(PyObject *tuple, void *result)
{
    Reach *reach = result;
    unsigned long long fenced, synced, stream_fenced;
    long long stream;
    int live_streams, pinned, unmapped;

    if (!PyArg_ParseTuple(tuple, "KKLKO&O&ppp", &fenced, &synced, &stream, &stream_fenced,
                          convert_optional_arena, &reach->own, convert_optional_arena, &reach->also,
                          &live_streams, &pinned, &unmapped))
        return false;
    *reach = (Reach){reach->own,    reach->also,  fenced, synced,  stream,
                     stream_fenced, live_streams, pinned, unmapped};
    return true;
}
