/* Fails chosen host allocations, as `_testcapi.set_nomemory` does, but spares the simulator: it is
 * written in Python, and a real driver would not be left half-updated. */
#include <Python.h>

#include <dlfcn.h>
#include <execinfo.h>

static const PyMemAllocatorDomain domains[] = {PYMEM_DOMAIN_RAW, PYMEM_DOMAIN_MEM,
                                               PYMEM_DOMAIN_OBJ};
static PyMemAllocatorEx originals[3];
static PyObject *marker;
static _Thread_local int armed, nested;
static long seen, first, last;
static size_t least_size;

/* The simulator pauses the collector. So do the allocator's listings, whose modules are marked. */
static int in_simulator(void)
{
    if (!PyGILState_Check())
        return 1;
    if (PyGC_IsEnabled())
        return 0;
    PyObject *globals = PyEval_GetGlobals();
    return !globals || !PyDict_Contains(globals, marker);
}

/* The simulator's C side builds arguments before it pauses anything. CPython leaks a function's
 * arguments if it cannot make one of its cells, and 3.13 crashes later if it cannot make a
 * function. This is too slow to ask every time. */
static int caller_is_spared(void)
{
    void *callers[16];
    Dl_info found;

    for (int i = backtrace(callers, 16) - 1; i >= 0; i--) {
        if (!dladdr(callers[i], &found))
            continue;
        if (strstr(found.dli_fname, "_libcuda") ||
            (found.dli_sname && (strcmp(found.dli_sname, "PyCell_New") == 0 ||
                                 strncmp(found.dli_sname, "PyFunction_New", 14) == 0)))
            return 1;
    }
    return 0;
}

static int fails(size_t size)
{
    if (!armed || nested || size < least_size || in_simulator())
        return 0;
    seen++;
    return seen > first && seen <= last && !caller_is_spared();
}

/* One domain's allocator calls another's, which must not count again. */
#define FORWARD(size, function, ...) \
    PyMemAllocatorEx *original = context; \
    if (fails(size)) \
        return NULL; \
    nested++; \
    void *memory = original->function(original->ctx, __VA_ARGS__); \
    nested--; \
    return memory

static void *failing_malloc(void *context, size_t size)
{
    FORWARD(size, malloc, size);
}

static void *failing_calloc(void *context, size_t count, size_t size)
{
    FORWARD(count * size, calloc, count, size);
}

static void *failing_realloc(void *context, void *old, size_t size)
{
    FORWARD(size, realloc, old, size);
}

static void plain_free(void *context, void *memory)
{
    PyMemAllocatorEx *original = context;
    original->free(original->ctx, memory);
}

void attach(PyObject *name)
{
    marker = Py_NewRef(name);
    for (int i = 0; i < 3; i++) {
        PyMem_GetAllocator(domains[i], &originals[i]);
        PyMem_SetAllocator(domains[i],
                           &(PyMemAllocatorEx){&originals[i], failing_malloc, failing_calloc,
                                               failing_realloc, plain_free});
    }
}

/* Of this thread's allocations of at least `size` bytes, lets `after` through and fails `times`. */
void arm(int after, int times, int size)
{
    seen = 0;
    first = after;
    last = (long)after + times;
    least_size = size;
    armed = 1;
}

static PyObject *disarm(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing))
{
    armed = 0;
    return PyLong_FromLong(seen);
}

/* A function that returns how many were counted. Calling it through ctypes would allocate. */
PyObject *make_disarm(void)
{
    static PyMethodDef definition = {"disarm", disarm, METH_NOARGS, NULL};
    return PyCFunction_New(&definition, NULL);
}
