/* The fast path, for a client that is written in Python. */
#include "clients.h"

static PyObject *allocate_block(PyObject *UNUSED(module), PyObject *arguments)
{
    RoutesObject *pool;
    PyObject *request;
    Place place;
    BlockObject *handle;

    if (!PyArg_ParseTuple(arguments, "O!O!O&", types.routes, &pool, &PyLong_Type, &request,
                          convert_place, &place) ||
        !require_driver() || !(handle = (BlockObject *)PyType_GenericAlloc(types.block, 0)))
        return NULL;
    thread_calls_cuda = true;
    int overflow;
    uint64_t size = PyLong_AsLongLongAndOverflow(request, &overflow);
    pool = pool_in_context(pool);
    if (size && size <= HEAP_SIZE_MAX &&
        (handle->block = pool_alloc(&pool->routes, size, &place, false, stack_of_caller())))
        return (PyObject *)handle;
    Py_DECREF(handle);
    return PyObject_CallMethod((PyObject *)pool, "serve", "ON", request, place_to_tuple(place));
}

static PyObject *free_block(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *handle;
    Place place;
    Block *block;

    if (!PyArg_ParseTuple(arguments, "OO&", &handle, convert_place, &place) ||
        !(block = block_claim(handle)))
        return NULL;
    guard_tell(block, "note_free");
    python_free(block, &place);
    Py_RETURN_NONE;
}

PyMethodDef plain_functions[] = {
    {"allocate_block", allocate_block, METH_VARARGS, NULL},
    {"free_block", free_block, METH_VARARGS, NULL},
    {NULL},
};
