/* The Python module: the simulator's lock, writes to the mirror, and host memory. */
#include "sim.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static _Atomic(PyObject *) fallbacks; /* name -> the model's version of a function written in C */
static atomic_bool started, forked;

bool model_is_attached(void)
{
    return fallbacks != NULL;
}

bool python_is_exiting(void)
{
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

/* The lock
 *
 * The collector is paused while it is held. A real CUDA call never runs destructors, and one that
 * ran here would find the model half-updated, or wait for a thread that is waiting for this lock.
 */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int depth;
static bool collector_is_paused;
static PyObject *litter; /* a list of objects to drop once the lock is released */

static double seconds_held;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void lock(void)
{
    /* At exit no other thread will run again, and a daemon may have stopped with the lock. */
    if (!python_is_exiting() && pthread_mutex_trylock(&mutex) != 0) {
        PyThreadState *state = PyEval_SaveThread();
        pthread_mutex_lock(&mutex);
        PyEval_RestoreThread(state);
    }
    seconds_held -= now();
    collector_is_paused |= PyGC_Disable();
}

static void resume_collector(void)
{
    if (collector_is_paused)
        PyGC_Enable();
    collector_is_paused = false;
}

static void unlock(void)
{
    PyObject *dropped = litter;
    litter = NULL;
    resume_collector();
    seconds_held += now();
    if (!python_is_exiting())
        pthread_mutex_unlock(&mutex);
    Py_XDECREF(dropped);
}

/* Without the GIL, an object that another thread has dropped is destroyed between any two bytecodes
 * of its maker, and the collector's pause does not stop that. So the allocator's destructors ask.
 */
bool simIsInCall(void)
{
    return depth > 0;
}

PyObject *call_locked(PyObject *function, PyObject *args, PyObject *kwargs)
{
    if (depth++ == 0)
        lock();
    PyObject *result = PyObject_Call(function, args, kwargs);
    if (--depth == 0)
        unlock();
    /* The last destructors run after the model's modules have been emptied. */
    if (!result && python_is_exiting() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    return result;
}

int ask_model(const char *name, PyObject *args)
{
    PyObject *function = args ? PyMapping_GetItemString(fallbacks, name) : NULL;
    PyObject *result = function ? call_locked(function, args, NULL) : NULL;
    int answer = !result ? -1 : result == Py_None ? 0 : (int)PyLong_AsLong(result);
    Py_XDECREF(result);
    Py_XDECREF(function);
    Py_XDECREF(args);
    return answer;
}

static PyObject *locked(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? call_locked(function, rest, kwargs) : NULL;
    Py_XDECREF(rest);
    return result;
}

static PyObject *nap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int held = depth;
    depth = 0;
    if (held)
        unlock();
    PyThreadState *state = PyEval_SaveThread();
    usleep(200);
    PyEval_RestoreThread(state);
    int interrupted = PyErr_CheckSignals();
    if (held)
        lock();
    depth = held;
    return interrupted ? NULL : Py_NewRef(Py_None);
}

static PyObject *model_seconds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyFloat_FromDouble(seconds_held);
}

static PyObject *drop_later(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (depth > 0 && !litter && !(litter = PyList_New(0)))
        return NULL;
    if (depth > 0 && PyList_Append(litter, object) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* The process and its threads */

static void reset_in_child(void)
{
    if (depth == 0)
        pthread_mutex_init(&mutex, NULL); /* Its owner may not exist in the child. */
    forked = started;
    mirror_is_valid = false;
}

static PyObject *after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    resume_collector();
    Py_RETURN_NONE;
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *functions)
{
    if (pthread_atfork(NULL, NULL, reset_in_child) != 0)
        return PyErr_NoMemory();
    fallbacks = Py_NewRef(functions);
    Py_RETURN_NONE;
}

static PyObject *forked_after_start(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(forked);
}

static PyObject *thread_serial(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    static atomic_size_t last;
    static _Thread_local size_t serial;
    if (serial == 0)
        serial = ++last;
    return PyLong_FromSize_t(serial);
}

/* The mirror */

static PyObject *mirror_process(PyObject *Py_UNUSED(module), PyObject *args)
{
    int has_started, may_answer;
    if (!PyArg_ParseTuple(args, "pp", &has_started, &may_answer))
        return NULL;
    started = has_started;
    mirror_is_valid = has_started && may_answer && !forked;
    Py_RETURN_NONE;
}

static PyObject *mirror_thread(PyObject *Py_UNUSED(module), PyObject *args)
{
    int device, in_callback;
    unsigned long long legacy, own_stream;
    if (!PyArg_ParseTuple(args, "ipKK", &device, &in_callback, &legacy, &own_stream))
        return NULL;
    thread_mirror = (ThreadMirror){device, in_callback, legacy, own_stream};
    Py_RETURN_NONE;
}

static PyObject *mirror_stream(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned slot;
    int state;
    unsigned long long id, capture_id, graph;
    if (!PyArg_ParseTuple(args, "IKiKK", &slot, &id, &state, &capture_id, &graph))
        return NULL;
    if (slot >= MAX_STREAMS)
        return PyErr_Format(PyExc_IndexError, "no stream slot %u", slot);
    StreamMirror *stream = &stream_mirrors[slot];
    /* Readers take no lock. One that sees CAPTURING must find that capture's id. */
    if (state == CAPTURING) {
        stream->capture_id = capture_id;
        stream->graph = graph;
    }
    stream->state = state;
    stream->id = id;
    return PyLong_FromVoidPtr(stream);
}

static PyObject *py_get_device(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int device = get_device(0);
    return device < 0 ? NULL : PyLong_FromLong(device);
}

static PyObject *py_stream_is_capturing(PyObject *Py_UNUSED(module), PyObject *stream)
{
    Py_ssize_t handle = PyNumber_AsSsize_t(stream, PyExc_OverflowError);
    int state = handle == -1 && PyErr_Occurred() ? -1 : stream_is_capturing(handle, 0);
    return state < 0 ? NULL : PyBool_FromLong(state);
}

/* Host memory */

static PyObject *map_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t address, size, offset = 0;
    int usable, file = -1;
    if (!PyArg_ParseTuple(args, "nnp|in", &address, &size, &usable, &file, &offset))
        return NULL;
    int flags = MAP_NORESERVE | (address ? MAP_FIXED : 0) |
                (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    void *pages = mmap((void *)address, (size_t)size, usable ? PROT_READ | PROT_WRITE : PROT_NONE,
                       flags, file, offset);
    if (pages == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    if (usable && file < 0)
        madvise(pages, (size_t)size, MADV_NOHUGEPAGE); /* One byte must not cost a 2 MiB page. */
    return PyLong_FromVoidPtr(pages);
}

static PyObject *unmap_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t address, size;
    if (!PyArg_ParseTuple(args, "nn", &address, &size))
        return NULL;
    if (munmap((void *)address, (size_t)size) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *memory_file(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    enum { CLOSE_ON_EXEC = 1 };
    long file = syscall(SYS_memfd_create, "simulated-device", CLOSE_ON_EXEC);
    return file < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(file);
}

static PyObject *punch_hole(PyObject *Py_UNUSED(module), PyObject *args)
{
    int file;
    Py_ssize_t offset, size;
    if (!PyArg_ParseTuple(args, "inn", &file, &offset, &size))
        return NULL;
    return PyBool_FromLong(
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) == 0);
}

static PyObject *discard_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t address, size;
    if (!PyArg_ParseTuple(args, "nn", &address, &size))
        return NULL;
    return PyBool_FromLong(madvise((void *)address, (size_t)size, MADV_DONTNEED) == 0);
}

static PyObject *fill(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t address, size;
    int value;
    if (!PyArg_ParseTuple(args, "nin", &address, &value, &size))
        return NULL;
    memset((void *)address, value, (size_t)size);
    Py_RETURN_NONE;
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { STEP = 4096 };
    Py_ssize_t to, from, size;
    if (!PyArg_ParseTuple(args, "nnn", &to, &from, &size))
        return NULL;
    /* Most of a big array was never written. Skipping equal pages saves real memory in the copy. */
    for (Py_ssize_t done = 0; done < size; done += STEP) {
        size_t step = (size_t)Py_MIN(STEP, size - done);
        if (memcmp((void *)(to + done), (void *)(from + done), step) != 0)
            memmove((void *)(to + done), (void *)(from + done), step);
    }
    Py_RETURN_NONE;
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t address;
    PyObject *sizes;
    if (!PyArg_ParseTuple(args, "nO!", &address, &PyTuple_Type, &sizes))
        return NULL;
    const char *const *pointers = (const char *const *)address;
    PyObject *values = PyList_New(PyTuple_GET_SIZE(sizes));
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(sizes); i++) {
        Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GET_ITEM(sizes, i));
        PyObject *value = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(pointers[i], size);
        if (!value) {
            Py_DECREF(values);
            return NULL;
        }
        if (!pointers[i])
            memset(PyBytes_AS_STRING(value), 0, (size_t)size);
        PyList_SET_ITEM(values, i, value);
    }
    return values;
}

/* _libcuda.pyi documents these. */
static PyMethodDef methods[] = {
    {"locked", (PyCFunction)(void (*)(void))locked, METH_VARARGS | METH_KEYWORDS, NULL},
    {"nap", nap, METH_NOARGS, NULL},
    {"model_seconds", model_seconds, METH_NOARGS, NULL},
    {"drop_later", drop_later, METH_O, NULL},
    {"attach", attach, METH_O, NULL},
    {"after_fork", after_fork, METH_NOARGS, NULL},
    {"forked_after_start", forked_after_start, METH_NOARGS, NULL},
    {"thread_serial", thread_serial, METH_NOARGS, NULL},
    {"mirror_process", mirror_process, METH_VARARGS, NULL},
    {"mirror_thread", mirror_thread, METH_VARARGS, NULL},
    {"mirror_stream", mirror_stream, METH_VARARGS, NULL},
    {"get_device", py_get_device, METH_NOARGS, NULL},
    {"stream_is_capturing", py_stream_is_capturing, METH_O, NULL},
    {"make_pointer", make_pointer, METH_VARARGS, NULL},
    {"capsule_signature", capsule_signature, METH_O, NULL},
    {"redirect_capsule", redirect_capsule, METH_VARARGS, NULL},
    {"map_pages", map_pages, METH_VARARGS, NULL},
    {"unmap_pages", unmap_pages, METH_VARARGS, NULL},
    {"discard_pages", discard_pages, METH_VARARGS, NULL},
    {"memory_file", memory_file, METH_NOARGS, NULL},
    {"punch_hole", punch_hole, METH_VARARGS, NULL},
    {"fill", fill, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static int add_constants(PyObject *module)
{
    if (PyModule_AddIntMacro(module, MAX_STREAMS) < 0 ||
        PyModule_AddIntConstant(module, "GET_DEVICE", (long)get_device) < 0)
        return -1;
    return PyModule_AddIntConstant(module, "STREAM_IS_CAPTURING", (long)stream_is_capturing);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)add_constants},
#ifdef Py_mod_multiple_interpreters
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED},
#endif
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "allocator.sim._libcuda",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__libcuda(void)
{
    return PyModuleDef_Init(&definition);
}
