/* Python's handle on the blocks that a graph uses. */
#include "python.h"

typedef struct {
    PyObject_HEAD
    GraphUses uses;
} UsesObject;

static PyObject *uses_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    uint64_t capture;

    if (!PyArg_ParseTuple(arguments, "k", &capture) || !require_driver())
        return NULL;
    UsesObject *self = (UsesObject *)type->tp_alloc(type, 0);
    if (self)
        uses_init(&self->uses, capture);
    return (PyObject *)self;
}

static void uses_dealloc(UsesObject *self)
{
    uses_destroy(&self->uses);
    object_free(self);
}

static PyObject *scan(UsesObject *self, PyObject *arguments)
{
    intptr_t stream;
    int thorough, decides;

    if (!PyArg_ParseTuple(arguments, "npp", &stream, &thorough, &decides))
        return NULL;
    bool scanned = uses_scan(&self->uses, stream, thorough, decides);
    if (scanned && __atomic_exchange_n(&self->uses.reader.out_of_memory, false, __ATOMIC_RELAXED))
        return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyBool_FromLong(scanned);
}

/* Scans another thread's capture, though a graph has no lock. While this thread holds the GIL no
 * other begins a CuPy call, and the sleep lets one that is under way finish. Without a GIL nothing
 * keeps the capturing thread out, so there is no scan. */
static PyObject *scan_from_outside(UsesObject *self, PyObject *stream)
{
#ifdef Py_GIL_DISABLED
    (void)self, (void)stream;
    Py_RETURN_FALSE;
#else
    nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    PyObject *arguments = Py_BuildValue("Oii", stream, true, true);
    PyObject *scanned = arguments ? scan(self, arguments) : NULL;
    Py_XDECREF(arguments);
    return scanned;
#endif
}

static PyObject *claim(UsesObject *self, PyObject *arguments)
{
    BlockObject *handle;
    int kind;

    if (!PyArg_ParseTuple(arguments, "O!i", types.block, &handle, &kind))
        return NULL;
    Block *block = handle->deferred ? handle->deferred->block : NULL;
    return !block || uses_claim(&self->uses, block, kind) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *drop_transient(UsesObject *self, PyObject *UNUSED(nothing))
{
    uses_drop_transient(&self->uses);
    Py_RETURN_NONE;
}

static PyObject *drop_neighbours(UsesObject *self, PyObject *UNUSED(nothing))
{
    uses_drop_neighbours(&self->uses);
    Py_RETURN_NONE;
}

static PyObject *reopen(UsesObject *self, PyObject *UNUSED(nothing))
{
    STORE(self->uses.is_open, true);
    Py_RETURN_NONE;
}

static PyObject *close_uses(UsesObject *self, PyObject *nothing_added_since_scan)
{
    bool done = uses_close(&self->uses, nothing_added_since_scan == Py_True);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *release(UsesObject *self, PyObject *UNUSED(nothing))
{
    uses_release(&self->uses);
    Py_RETURN_NONE;
}

static PyObject *pool_ids(UsesObject *self, PyObject *UNUSED(nothing))
{
    Rows rows = {0};

    runtime_lock();
    for (size_t i = 0; i < self->uses.pool_ids.count; i++)
        ADD_ROW(&rows, ((uint32_t *)self->uses.pool_ids.items)[i]);
    for (size_t i = 0; i < self->uses.live_pool_ids.count; i++)
        ADD_ROW(&rows, ((uint32_t *)self->uses.live_pool_ids.items)[i]);
    runtime_unlock();
    return rows_to_list(&rows, 1);
}

static PyObject *foreign_words(UsesObject *self, PyObject *UNUSED(nothing))
{
    Rows rows = {0};

    runtime_lock();
    for (size_t i = 0; i < self->uses.foreign.count; i++)
        ADD_ROW(&rows, ((uint64_t *)self->uses.foreign.items)[i]);
    runtime_unlock();
    return rows_to_list(&rows, 1);
}

static PyMemberDef uses_members[] = {
    {"is_complete", T_BOOL, offsetof(UsesObject, uses.is_complete), READONLY, NULL},
    {"began_at", T_ULONG, offsetof(UsesObject, uses.began_at), READONLY, NULL},
    {NULL},
};

static PyMethodDef uses_methods[] = {
    {"scan", (PyCFunction)scan, METH_VARARGS, NULL},
    {"scan_from_outside", (PyCFunction)scan_from_outside, METH_O, NULL},
    {"claim", (PyCFunction)claim, METH_VARARGS, NULL},
    {"drop_transient", (PyCFunction)drop_transient, METH_NOARGS, NULL},
    {"drop_neighbours", (PyCFunction)drop_neighbours, METH_NOARGS, NULL},
    {"reopen", (PyCFunction)reopen, METH_NOARGS, NULL},
    {"close", (PyCFunction)close_uses, METH_O, NULL},
    {"release", (PyCFunction)release, METH_NOARGS, NULL},
    {"pool_ids", (PyCFunction)pool_ids, METH_NOARGS, NULL},
    {"foreign_words", (PyCFunction)foreign_words, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot uses_slots[] = {
    {Py_tp_new, uses_new},
    {Py_tp_dealloc, uses_dealloc},
    {Py_tp_methods, uses_methods},
    {Py_tp_members, uses_members},
    {0},
};

PyType_Spec uses_spec = {"allocator._core.GraphUses", sizeof(UsesObject), 0, FINAL_TYPE,
                         uses_slots};
