/* Stands in for the methods of CuPy's streams, and for their `ptr`, to report each use to the
 * runtime. Only captures need the Python half, in allocator/_clients/cupy/streams.py. */
#include "../runtime/captures.h"
#include "clients.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *fields; /* for functools.wraps */
    PyObject *original;
    PyObject *before, *after; /* Each is given the stream. */
    char active;
} MethodObject;

static PyObject *device_name, *handle_name, *foreign_name;
/* Set while the thread is in a method that reads a handle but queues no work that uses memory. */
static _Thread_local bool is_quiet;

static PyObject *quiet_call(PyObject *self, PyObject *const *arguments, size_t count,
                            PyObject *keywords)
{
    bool *flag = &is_quiet, was_quiet = *flag;

    *flag = true;
    PyObject *original = ((MethodObject *)self)->original;
    PyObject *result = PyObject_Vectorcall(original, arguments, count, keywords);
    *flag = was_quiet;
    return result;
}

static bool is_usable(PyObject *self, size_t count)
{
    return PyVectorcall_NARGS(count) && ((MethodObject *)self)->active && python_reachable();
}

static bool call_with(PyObject *step, PyObject *stream)
{
    PyObject *result = PyObject_CallOneArg(step, stream);

    Py_XDECREF(result);
    return result;
}

/* Switching */

static bool enter(const Place *place)
{
    runtime_lock();
    bool entered = stream_enter(place);
    runtime_unlock();
    uint64_t id;
    if (!entered && (place->stream <= 0 || check_driver(driver.stream_id(place->stream, &id))))
        PyErr_NoMemory();
    return entered;
}

/* Leaving a `with` block switches the stream of its own device, which need not be current. */
bool cupy_report_streams(Place *place)
{
    bool was_quiet = is_quiet, done;

    is_quiet = true;
    done = cupy_current_place(place);
    for (size_t i = 0; done && this_thread && i < this_thread->current.count; i++) {
        Place other = {.device = ((Current *)this_thread->current.items)[i].device};
        if (other.device != place->device)
            done = cupy_place_on(&other, other.device) && enter(&other);
    }
    is_quiet = was_quiet;
    return done && enter(place);
}

static PyObject *switch_call(PyObject *self, PyObject *const *arguments, size_t count,
                             PyObject *keywords)
{
    const MethodObject *method = (MethodObject *)self;
    PyObject *type = NULL, *value = NULL, *traceback = NULL;
    Place place;

    if (!is_usable(self, count))
        return quiet_call(self, arguments, count, keywords);
    runtime_lock();
    bool has_left = !open_captures.count && streams_leave_external(false);
    runtime_unlock();
    if (!has_left && !call_with(method->before, arguments[0]))
        PyErr_Fetch(&type, &value, &traceback); /* The switch must happen all the same. */

    PyObject *result = quiet_call(self, arguments, count, keywords);
    if (!result) {
        Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
        return NULL;
    }
    if (type || !driver.capture_info || !cupy_report_streams(&place) || place.capture ||
        LOAD(open_captures.count)) {
        PyErr_Clear();
        Py_SETREF(result,
                  PyObject_CallFunctionObjArgs(method->after, arguments[0], result, value, NULL));
        Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
    }
    return result;
}

/* Making and dropping */

/* Returns the handle that dropping the stream destroys, or 0. */
static int64_t own_handle(PyObject *stream, int *device)
{
    PyObject *fields = PyObject_GenericGetDict(stream, NULL);

    if (!fields) {
        PyErr_Clear();
        return 0;
    }
    Py_DECREF(fields); /* The stream keeps it. */
    PyObject *number = PyDict_GetItem(fields, device_name);
    PyObject *handle = PyDict_GetItem(fields, handle_name);
    PyObject *foreign = PyDict_GetItem(fields, foreign_name);
    if (!number || !handle || (foreign && foreign != Py_None))
        return 0;
    return (*device = (int)PyLong_AsLong(number)) >= 0 ? PyLong_AsLong(handle) : 0;
}

static PyObject *create_call(PyObject *self, PyObject *const *arguments, size_t count,
                             PyObject *keywords)
{
    thread_calls_cuda = true;
    /* A dropped stream may be waiting to leave its cache to this one. */
    if (LOAD(events_scheduled))
        events_process(-1);
    PyObject *result = quiet_call(self, arguments, count, keywords);
    int device;
    int64_t handle = result && is_usable(self, count) ? own_handle(arguments[0], &device) : 0;

    if (handle > ANY_STREAM) {
        runtime_lock();
        bool is_tracked = stream_track(device, handle);
        runtime_unlock();
        if (!is_tracked)
            Py_SETREF(result, PyErr_NoMemory());
    }
    return result;
}

/* If the stream cannot be destroyed now, `before` arranges for that to happen later. */
static PyObject *drop_call(PyObject *self, PyObject *const *arguments, size_t count,
                           PyObject *keywords)
{
    DriverState state = {0};
    int device;

    if (!python_reachable())
        Py_RETURN_NONE;
    int64_t handle = is_usable(self, count) ? own_handle(arguments[0], &device) : 0;
    runtime_lock();
    Stream *stream = stream_tracked(handle);
    bool is_used = stream && stream_was_used(stream);
    bool may_end =
        !is_used || (destructor_may_call_cuda() && !open_captures.count && driver.capture_info);
    runtime_unlock();
    if (is_used && may_end)
        may_end = !driver_enter(-1, &state);
    if (stream && may_end) {
        bool is_here = is_used && cupy_device() == device;
        PyErr_Clear();
        runtime_lock();
        may_end = stream_end(stream, is_here);
        runtime_unlock();
    }
    PyObject *result = may_end ? quiet_call(self, arguments, count, keywords)
                               : PyObject_CallOneArg(((MethodObject *)self)->before, arguments[0]);
    driver_leave(&state);
    return result;
}

static bool intern(PyObject **name, const char *text)
{
    return *name || (*name = PyUnicode_InternFromString(text));
}

static PyObject *method_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *original, *before = NULL, *after = NULL;
    MethodObject *self;
    const char *name;

    if (!PyArg_ParseTuple(arguments, "sO|OO", &name, &original, &before, &after) ||
        !intern(&device_name, "device_id") || !intern(&handle_name, "ptr") ||
        !intern(&foreign_name, "_foreign_stream_ref") ||
        !(self = (MethodObject *)type->tp_alloc(type, 0)))
        return NULL;
    self->vectorcall = after                           ? switch_call
                       : before                        ? drop_call
                       : strcmp(name, "__init__") == 0 ? create_call
                                                       : quiet_call;
    self->original = Py_NewRef(original);
    self->before = Py_XNewRef(before);
    self->after = Py_XNewRef(after);
    self->active = true;
    return (PyObject *)self;
}

static void method_dealloc(MethodObject *self)
{
    PyObject *held[] = {self->fields, self->original, self->before, self->after};

    for (size_t i = 0; i < Py_ARRAY_LENGTH(held); i++)
        Py_XDECREF(held[i]);
    object_free(self);
}

static PyObject *method_bind(PyObject *self, PyObject *stream, PyObject *UNUSED(type))
{
    return stream ? PyMethod_New(self, stream) : Py_NewRef(self);
}

static PyMemberDef method_members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(MethodObject, fields), READONLY, NULL},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(MethodObject, vectorcall), READONLY, NULL},
    {"active", T_BOOL, offsetof(MethodObject, active), 0, NULL},
    {NULL},
};

static PyGetSetDef method_properties[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {NULL},
};

static PyType_Slot method_slots[] = {
    {Py_tp_new, method_new},
    {Py_tp_call, PyVectorcall_Call},
    {Py_tp_descr_get, method_bind},
    {Py_tp_dealloc, method_dealloc},
    {Py_tp_members, method_members},
    {Py_tp_getset, method_properties},
    {0},
};

PyType_Spec stream_method_spec = {
    "allocator._core.StreamMethod", sizeof(MethodObject), 0,
    FINAL_TYPE | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, method_slots};

/* The descriptor for `ptr`, which stays in each stream's dictionary. No work reaches a stream that
 * is not current without a read of it. */

static PyObject *watcher_get(PyObject *self, PyObject *instance, PyObject *UNUSED(type))
{
    if (!instance)
        return Py_NewRef(self);

    PyObject *fields = PyObject_GenericGetDict(instance, NULL);
    PyObject *value = fields ? Py_XNewRef(PyDict_GetItemWithError(fields, handle_name)) : NULL;
    Py_XDECREF(fields);
    if (!value && !PyErr_Occurred())
        PyErr_SetObject(PyExc_AttributeError, handle_name);
    if (value && !is_quiet && PyLong_Check(value) && python_reachable()) {
        int overflow;
        int64_t key = cupy_key(PyLong_AsLongAndOverflow(value, &overflow));
        runtime_lock();
        stream_name(-1, key);
        runtime_unlock();
    }
    return value;
}

static int watcher_set(PyObject *UNUSED(self), PyObject *instance, PyObject *value)
{
    PyObject *fields = PyObject_GenericGetDict(instance, NULL);

    if (!fields)
        return -1;
    int status =
        value ? PyDict_SetItem(fields, handle_name, value) : PyDict_DelItem(fields, handle_name);
    Py_DECREF(fields);
    return status;
}

static PyType_Slot watcher_slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_descr_get, watcher_get},
    {Py_tp_descr_set, watcher_set},
    {0},
};

PyType_Spec watcher_spec = {"allocator._core.Watcher", sizeof(PyObject), 0, FINAL_TYPE,
                            watcher_slots};
