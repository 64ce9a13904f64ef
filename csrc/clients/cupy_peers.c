/* Hearing of CuPy's copies between devices, and of the peers that it enables.
 *
 * CuPy makes those calls from Cython, so no Python method can be wrapped. But each of its modules
 * keeps a pointer to every function that it imports from another, and that pointer can be replaced.
 */
#include "clients.h"

/* cudaMemcpyDefault, which CuPy passes only for a copy between two of its pointers */
enum { KIND_DEFAULT = 4 };
enum { COPY, COPY_ASYNC, ENABLE_PEER, ROUTES };

static struct {
    void *original;
    PyObject *handler;
} routes[ROUTES];

static PyObject *copy(intptr_t dst, intptr_t src, size_t size, int kind, int skip_dispatch)
{
    __typeof__(copy) *original = routes[COPY].original;

    if (kind != KIND_DEFAULT)
        return original(dst, src, size, kind, skip_dispatch);
    return PyObject_CallFunction(routes[COPY].handler, "nnk", dst, src, size);
}

static PyObject *copy_async(intptr_t dst, intptr_t src, size_t size, int kind, intptr_t stream,
                            int skip_dispatch)
{
    __typeof__(copy_async) *original = routes[COPY_ASYNC].original;

    if (kind != KIND_DEFAULT)
        return original(dst, src, size, kind, stream, skip_dispatch);
    return PyObject_CallFunction(routes[COPY_ASYNC].handler, "nnkn", dst, src, size, stream);
}

static PyObject *enable_peer(int peer, int UNUSED(skip_dispatch))
{
    return PyObject_CallFunction(routes[ENABLE_PEER].handler, "i", peer);
}

static const struct {
    void *function;
    const char *signature;
} replacements[ROUTES] = {
    {copy, "PyObject *(intptr_t, intptr_t, size_t, int, int __pyx_skip_dispatch)"},
    {copy_async, "PyObject *(intptr_t, intptr_t, size_t, int, intptr_t, int __pyx_skip_dispatch)"},
    {enable_peer, "PyObject *(int, int __pyx_skip_dispatch)"},
};

typedef struct {
    void *value, **slot;
    int matches;
} Search;

static void note_if_equal(void **slot, void *context)
{
    Search *search = context;

    if (*slot == search->value) {
        search->slot = slot;
        search->matches++;
    }
}

/* Replaces the library's pointer to a function. It changes nothing, and returns False, unless the
 * signature is right and the library has exactly one such pointer. */
static PyObject *cupy_reroute(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *path, *capsule, *handler;
    unsigned char index;

    if (!PyArg_ParseTuple(arguments, "bSOO", &index, &path, &capsule, &handler))
        return NULL;
    if (index >= ROUTES || !PyCapsule_IsValid(capsule, replacements[index].signature))
        Py_RETURN_FALSE;
    if (routes[index].handler)
        Py_RETURN_TRUE;

    Search search = {.value = PyCapsule_GetPointer(capsule, replacements[index].signature)};
    library_visit_variables(PyBytes_AS_STRING(path), note_if_equal, &search);
    if (search.matches != 1)
        Py_RETURN_FALSE;
    routes[index].original = search.value;
    routes[index].handler = Py_NewRef(handler);
    __atomic_store_n(search.slot, replacements[index].function, __ATOMIC_RELEASE);
    Py_RETURN_TRUE;
}

PyMethodDef cupy_peer_functions[] = {
    {"cupy_reroute", cupy_reroute, METH_VARARGS, NULL},
    {NULL},
};
