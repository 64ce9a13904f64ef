/* A device's lock, and the guard that makes driver calls safe. They are in C so that Ctrl-C cannot
 * land between taking something and arranging to give it back. */
#include "python.h"

static PyObject *check_status;

/* The simulated driver may raise rather than return a status. */
bool check_driver(int status)
{
    if (status && !PyErr_Occurred())
        Py_XDECREF(PyObject_CallFunction(check_status, "i", status));
    return !PyErr_Occurred();
}

static PyObject *bind_driver(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *check;
    const char *entry_points;
    Py_ssize_t size;

    if (!PyArg_ParseTuple(arguments, "Oy#", &check, &entry_points, &size))
        return NULL;
    if (size != sizeof driver)
        return PyErr_Format(PyExc_ValueError, "expected one address for each entry point");
    check_status = Py_NewRef(check);
    memcpy(&driver, entry_points, sizeof driver);
    Py_RETURN_NONE;
}

bool require_driver(void)
{
    return driver.capture_info || PyErr_Format(PyExc_RuntimeError, "CUDA has not been started");
}

static PyObject *capture_on(PyObject *UNUSED(module), PyObject *argument)
{
    enum { NO_CONTEXT = 201 };
    int64_t key = PyLong_AsLong(argument);
    uint64_t capture = 0;

    if (PyErr_Occurred() || (key && !require_driver()))
        return NULL;
    int status = key ? driver_capture(handle_of(key), &capture, NULL) : 0;
    return check_driver(status == NO_CONTEXT ? 0 : status) ? PyLong_FromUnsignedLong(capture)
                                                           : NULL;
}

static PyObject *get_thread_serial(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    return PyLong_FromLong(thread_serial());
}

/* A clock for timing driver calls. It stops while the thread waits for a CPU, so that a loaded host
 * is not taken for a busy device. Reading the file from Python would give up the GIL. */
static PyObject *stall_clock(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    FILE *figures = fopen("/proc/thread-self/schedstat", "re");
    unsigned long long nanoseconds_waited = 0;
    struct timespec now;

    if (figures && fscanf(figures, "%*u %llu", &nanoseconds_waited) != 1)
        nanoseconds_waited = 0;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (figures)
        fclose(figures);
    return PyFloat_FromDouble(now.tv_sec + 1e-9 * (now.tv_nsec - (double)nanoseconds_waited));
}

PyMethodDef driver_functions[] = {
    {"stall_clock", stall_clock, METH_NOARGS, NULL},
    {"bind_driver", bind_driver, METH_VARARGS, NULL},
    {"capture_on", capture_on, METH_O, NULL},
    {"thread_serial", get_thread_serial, METH_NOARGS, NULL},
    {NULL},
};

/* Lock */

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock;
    int64_t holder;
    int depth;
} LockObject;

static int depth_here(LockObject *self)
{
    return LOAD(self->holder) == thread_serial() ? self->depth : 0;
}

/* False if the time ran out, or if a signal's handler raised. */
static bool lock_acquire(LockObject *self, PY_TIMEOUT_T microseconds)
{
    while (!depth_here(self) && !PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) {
        PyThreadState *state = PyEval_SaveThread();
        PyLockStatus status = PyThread_acquire_lock_timed(self->lock, microseconds, true);
        PyEval_RestoreThread(state);
        if (status == PY_LOCK_ACQUIRED)
            break;
        if (status == PY_LOCK_FAILURE || PyErr_CheckSignals() < 0)
            return false;
    }
    STORE(self->holder, thread_serial());
    self->depth++;
    return true;
}

static void lock_release(LockObject *self)
{
    if (depth_here(self) && --self->depth == 0) {
        STORE(self->holder, 0);
        PyThread_release_lock(self->lock);
    }
}

static PyObject *lock_new(PyTypeObject *type, PyObject *UNUSED(arguments), PyObject *UNUSED(names))
{
    LockObject *self = (LockObject *)type->tp_alloc(type, 0);

    if (self && !(self->lock = PyThread_allocate_lock()))
        Py_SETREF(self, (LockObject *)PyErr_NoMemory());
    return (PyObject *)self;
}

static void lock_dealloc(LockObject *self)
{
    if (self->lock)
        PyThread_free_lock(self->lock);
    object_free(self);
}

static PyObject *lock_enter(LockObject *self, PyObject *UNUSED(nothing))
{
    return lock_acquire(self, -1) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *lock_exit(LockObject *self, PyObject *const *UNUSED(error), Py_ssize_t UNUSED(n))
{
    lock_release(self);
    Py_RETURN_NONE;
}

static PyObject *lock_run_if_free(LockObject *self, PyObject *arguments)
{
    PyObject *step;
    double seconds;

    if (!PyArg_ParseTuple(arguments, "Od", &step, &seconds))
        return NULL;
    if (depth_here(self) || !lock_acquire(self, (PY_TIMEOUT_T)(seconds * 1e6)))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *result = PyObject_CallNoArgs(step);
    lock_release(self);
    return result;
}

static PyObject *lock_get_depth(LockObject *self, void *UNUSED(closure))
{
    return PyLong_FromLong(depth_here(self));
}

static PyMethodDef lock_methods[] = {
    {"__enter__", (PyCFunction)lock_enter, METH_NOARGS, NULL},
    {"__exit__", _PyCFunction_CAST(lock_exit), METH_FASTCALL, NULL},
    {"run_if_free", (PyCFunction)lock_run_if_free, METH_VARARGS, NULL},
    {NULL},
};

static PyGetSetDef lock_properties[] = {{"depth", (getter)lock_get_depth, NULL, NULL, NULL}, {0}};

static PyType_Slot lock_slots[] = {
    {Py_tp_new, lock_new},
    {Py_tp_dealloc, lock_dealloc},
    {Py_tp_methods, lock_methods},
    {Py_tp_getset, lock_properties},
    {0},
};

PyType_Spec lock_spec = {"allocator._core.Lock", sizeof(LockObject), 0, FINAL_TYPE, lock_slots};

/* Guard */

typedef struct {
    PyObject_HEAD
    int device;
    LockObject *lock; /* or NULL */
    DriverState state;
} GuardObject;

static PyObject *guard_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(names))
{
    int device = -1;
    PyObject *lock = NULL;

    if (!PyArg_ParseTuple(arguments, "|iO!", &device, types.lock, &lock) || !require_driver())
        return NULL;
    GuardObject *self = (GuardObject *)type->tp_alloc(type, 0);
    if (self) {
        self->device = device;
        self->lock = (LockObject *)Py_XNewRef(lock);
    }
    return (PyObject *)self;
}

static void guard_dealloc(GuardObject *self)
{
    Py_XDECREF(self->lock);
    object_free(self);
}

static PyObject *guard_exit(GuardObject *self, PyObject *const *UNUSED(error), Py_ssize_t UNUSED(n))
{
    int status = driver_leave(&self->state);

    if (self->lock)
        lock_release(self->lock);
    return check_driver(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *guard_enter(GuardObject *self, PyObject *UNUSED(nothing))
{
    if (self->lock && !lock_acquire(self->lock, -1))
        return NULL;
    thread_calls_cuda = true;
    if (check_driver(driver_enter(self->device, &self->state)))
        Py_RETURN_NONE;
    return guard_exit(self, NULL, 0);
}

static PyMethodDef guard_methods[] = {
    {"__enter__", (PyCFunction)guard_enter, METH_NOARGS, NULL},
    {"__exit__", _PyCFunction_CAST(guard_exit), METH_FASTCALL, NULL},
    {NULL},
};

static PyType_Slot guard_slots[] = {
    {Py_tp_new, guard_new}, {Py_tp_dealloc, guard_dealloc}, {Py_tp_methods, guard_methods}, {0}};

PyType_Spec guard_spec = {"allocator._core.Guard", sizeof(GuardObject), 0, FINAL_TYPE, guard_slots};
