/* What the fast path must know of captures and graphs, and how it learns that a graph is gone. */
#include "core.h"

/* A flag with two owners, the driver and a Life object. Whichever lets go last frees it. */
enum { BOTH_OWNERS, DRIVER_GONE, OBJECT_GONE };

typedef struct {
    PyObject_HEAD
    int *flag;
    void (*destructor)(void *);
} LifeObject;

static void let_go(int *flag, int state)
{
    if (__atomic_exchange_n(flag, state, __ATOMIC_ACQ_REL) != BOTH_OWNERS)
        free(flag);
}

/* A CUDA user object's destructor. It runs on a driver thread, perhaps after Python has gone. */
static void graph_destroyed(void *flag)
{
    let_go(flag, DRIVER_GONE);
}

static PyObject *life_new(PyTypeObject *type, PyObject *UNUSED(arguments), PyObject *UNUSED(names))
{
    int *flag = calloc(1, sizeof *flag);
    LifeObject *self = flag ? (LifeObject *)type->tp_alloc(type, 0) : NULL;

    if (!self) {
        free(flag);
        return PyErr_NoMemory();
    }
    self->flag = flag;
    self->destructor = graph_destroyed;
    return (PyObject *)self;
}

static void life_dealloc(LifeObject *self)
{
    let_go(self->flag, OBJECT_GONE);
    object_free(self);
}

static PyObject *life_get_over(LifeObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(__atomic_load_n(self->flag, __ATOMIC_ACQUIRE) == DRIVER_GONE);
}

static PyGetSetDef life_properties[] = {{"over", (getter)life_get_over, NULL, NULL, NULL}, {NULL}};

static PyMemberDef life_members[] = {
    {"address", T_PYSSIZET, offsetof(LifeObject, flag), READONLY, NULL},
    {"destructor", T_PYSSIZET, offsetof(LifeObject, destructor), READONLY, NULL},
    {NULL},
};

static PyType_Slot life_slots[] = {
    {Py_tp_new, life_new},
    {Py_tp_dealloc, life_dealloc},
    {Py_tp_getset, life_properties},
    {Py_tp_members, life_members},
    {0},
};

PyType_Spec life_spec = {"allocator._core.Life", sizeof(LifeObject), 0, FINAL_TYPE, life_slots};

static PyObject *tick(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    core_lock();
    Stamp ended = core.heap.now++;
    core_unlock();
    return PyLong_FromUnsignedLongLong(ended);
}

/* The two tables below change one row at a time, so that callers need no lock of their own. */

static void *with_room(void *table, size_t count, size_t row_size)
{
    return PyMem_RawRealloc(table, (count + 1) * row_size);
}

static PyObject *pin_live_blocks(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    Heap *heap = &core.heap;

    core_lock();
    Stamp ended = heap->now, *ends = with_room(heap->graph_ends, heap->graph_count, sizeof *ends);
    if (ends) {
        heap->graph_ends = ends;
        ends[heap->graph_count++] = heap->now++;
    }
    core_unlock();
    return ends ? PyLong_FromUnsignedLongLong(ended) : PyErr_NoMemory();
}

static PyObject *unpin_blocks(PyObject *UNUSED(module), PyObject *argument)
{
    Heap *heap = &core.heap;
    Stamp ended = PyLong_AsUnsignedLongLong(argument);
    size_t kept = 0;

    if (PyErr_Occurred())
        return NULL;
    core_lock();
    for (size_t i = 0; i < heap->graph_count; i++)
        if (heap->graph_ends[i] != ended)
            heap->graph_ends[kept++] = heap->graph_ends[i];
    heap->graph_count = kept;
    core_unlock();
    Py_RETURN_NONE;
}

static PyObject *watch_frees(PyObject *UNUSED(module), PyObject *argument)
{
    OpenCapture row = {thread_serial(), PyLong_AsUnsignedLongLong(argument)};

    if (PyErr_Occurred())
        return NULL;
    core_lock();
    OpenCapture *rows = with_room(core.open_captures, core.open_capture_count, sizeof row);
    if (rows) {
        core.open_captures = rows;
        rows[core.open_capture_count++] = row;
    }
    core_unlock();
    return rows ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *unwatch_frees(PyObject *UNUSED(module), PyObject *argument)
{
    uint64_t capture = PyLong_AsUnsignedLongLong(argument);
    size_t kept = 0;

    if (PyErr_Occurred())
        return NULL;
    core_lock();
    for (size_t i = 0; i < core.open_capture_count; i++)
        if (core.open_captures[i].capture != capture)
            core.open_captures[kept++] = core.open_captures[i];
    core.open_capture_count = kept;
    core_unlock();
    Py_RETURN_NONE;
}

PyMethodDef graph_functions[] = {
    {"tick", tick, METH_NOARGS, NULL},
    {"pin_live_blocks", pin_live_blocks, METH_NOARGS, NULL},
    {"unpin_blocks", unpin_blocks, METH_O, NULL},
    {"watch_frees", watch_frees, METH_O, NULL},
    {"unwatch_frees", unwatch_frees, METH_O, NULL},
    {NULL},
};
