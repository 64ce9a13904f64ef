/* C function pointers that lead to Python callables, for CuPy's capsules and for cuda-bindings.
 *
 * Every parameter of those functions is an integer or a pointer, and both x86-64 and AArch64 pass
 * such parameters one to a word, with the caller cleaning up. So one shape of function serves for
 * all: it takes more words than any caller passes, and a format says which of them mean something.
 */
#include "sim.h"

enum { MAX_WORDS = 11, MAX_TARGETS = 768 };

typedef struct {
    PyObject *function;
    char format[MAX_WORDS + 1];
    int result;       /* 'O' an object, 'n' an integer, 'f' a float, 's' a status for C */
    intptr_t failure; /* the return value that makes the Cython caller look for an exception */
} Target;

static Target targets[MAX_TARGETS];
static atomic_int target_count;
static Target float_target; /* A float returns in another register. Only one function has one. */

/* How Cython passes optional arguments. None of the modelled functions has more than one. */
typedef struct {
    int count;
    int first;
} Optional;

static PyObject *to_object(char kind, uintptr_t word)
{
    switch (kind) {
    case 'i':
        return PyLong_FromLong((int)word);
    case 'I':
        return PyLong_FromUnsignedLong((unsigned)word);
    case 'O':
        return Py_NewRef((PyObject *)word);
    case '?':
        return PyLong_FromLong(((const Optional *)word)->first);
    default:
        return PyLong_FromSize_t(word);
    }
}

static PyObject *to_arguments(const char *format, const uintptr_t *words)
{
    PyObject *list = PyList_New(0);
    for (int i = 0; list && format[i]; i++) {
        if (format[i] == '-' || (format[i] == '?' && !words[i]))
            continue;
        PyObject *item = to_object(format[i], words[i]);
        if (!item || PyList_Append(list, item) < 0)
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    PyObject *arguments = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return arguments;
}

static PyObject *call_target(const Target *target, const uintptr_t *words)
{
    PyObject *arguments = to_arguments(target->format, words);
    PyObject *result = arguments ? call_locked(target->function, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    return result;
}

static int dispatch_for_c(const Target *target, const uintptr_t *words)
{
    CCall call;
    if (!enter_from_c(&call))
        return DEINITIALIZED;
    PyObject *result = call_target(target, words);
    int status = !result || result == Py_None ? DEINITIALIZED : (int)PyLong_AsLong(result);
    Py_XDECREF(result);
    return return_to_c(&call, status);
}

/* Not inlined, or each of the hundreds of thunks would get a copy. */
static __attribute__((noinline)) intptr_t dispatch(const Target *target, const uintptr_t *words)
{
    if (target->result == 's')
        return dispatch_for_c(target, words);
    PyGILState_STATE gil = PyGILState_Ensure();
    PendingError pending = set_error_aside();
    PyObject *result = call_target(target, words);
    intptr_t value = (intptr_t)result;
    if (result && target->result == 'n') {
        value = result == Py_None ? 0 : PyLong_AsSsize_t(result);
        Py_DECREF(result);
    }
    if (PyErr_Occurred())
        value = target->failure;
    bring_error_back(pending);
    PyGILState_Release(gil);
    return value;
}

static float float_thunk(uintptr_t a, uintptr_t b)
{
    PendingError pending = set_error_aside();
    PyObject *result = call_target(&float_target, (uintptr_t[MAX_WORDS]){a, b});
    double value = result ? PyFloat_AsDouble(result) : 0;
    Py_XDECREF(result);
    bring_error_back(pending);
    return (float)value;
}

/* clang-format off */
#define WORDS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, \
              uintptr_t f, uintptr_t g, uintptr_t h, uintptr_t i, uintptr_t j, uintptr_t k
#define SIXTEEN(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
                      X(n##8) X(n##9) X(n##a) X(n##b) X(n##c) X(n##d) X(n##e) X(n##f)
#define TIMES_256(X, n) SIXTEEN(X, n##0) SIXTEEN(X, n##1) SIXTEEN(X, n##2) SIXTEEN(X, n##3) \
                      SIXTEEN(X, n##4) SIXTEEN(X, n##5) SIXTEEN(X, n##6) SIXTEEN(X, n##7) \
                      SIXTEEN(X, n##8) SIXTEEN(X, n##9) SIXTEEN(X, n##a) SIXTEEN(X, n##b) \
                      SIXTEEN(X, n##c) SIXTEEN(X, n##d) SIXTEEN(X, n##e) SIXTEEN(X, n##f)
#define EACH_TARGET(X) TIMES_256(X, 0x0) TIMES_256(X, 0x1) TIMES_256(X, 0x2)
#define DEFINE_THUNK(n) static intptr_t thunk_##n(WORDS) \
    { return dispatch(&targets[n], (uintptr_t[MAX_WORDS]){a, b, c, d, e, f, g, h, i, j, k}); }
#define NAME_THUNK(n) thunk_##n,

EACH_TARGET(DEFINE_THUNK)
static intptr_t (*const thunks[MAX_TARGETS])(WORDS) = {EACH_TARGET(NAME_THUNK)};
/* clang-format on */

PyObject *make_pointer(PyObject *Py_UNUSED(module), PyObject *args)
{
    Target target = {0};
    const char *format;
    if (!PyArg_ParseTuple(args, "OsCn", &target.function, &format, &target.result, &target.failure))
        return NULL;
    if (strlen(format) > MAX_WORDS)
        return PyErr_Format(PyExc_ValueError, "too many parameters: %s", format);
    strcpy(target.format, format);

    bool is_float = target.result == 'f';
    int index = is_float ? 0 : target_count++;
    if (is_float ? float_target.function != NULL : index >= MAX_TARGETS)
        return PyErr_Format(PyExc_RuntimeError, "the simulator is out of function pointers");
    Py_INCREF(target.function); /* Never released: the pointer may be called at any time. */
    *(is_float ? &float_target : &targets[index]) = target;
    return PyLong_FromSize_t(is_float ? (uintptr_t)float_thunk : (uintptr_t)thunks[index]);
}

PyObject *capsule_signature(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    const char *name = PyCapsule_GetName(capsule);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(name ? name : "");
}

PyObject *redirect_capsule(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;
    Py_ssize_t pointer;
    if (!PyArg_ParseTuple(args, "On", &capsule, &pointer) ||
        PyCapsule_SetPointer(capsule, (void *)pointer) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* The two runtime calls that CuPy makes all the time are answered from the mirror. */

int get_device(int Py_UNUSED(skip_dispatch))
{
    const ThreadMirror *thread = &thread_mirror;
    if ((mirror_is_valid && !thread->in_callback) || python_is_exiting())
        return thread->device;
    PendingError pending = set_error_aside();
    int device = ask_model("getDevice", PyTuple_New(0));
    bring_error_back(pending);
    return device;
}

int stream_is_capturing(intptr_t handle, int Py_UNUSED(skip_dispatch))
{
    const StreamMirror *stream = find_stream((uintptr_t)handle);
    int state = stream ? stream->state : -1;
    if (state == NOT_CAPTURING || state == CAPTURING)
        return state;
    PendingError pending = set_error_aside();
    state = ask_model("streamIsCapturing", Py_BuildValue("(n)", (Py_ssize_t)handle));
    bring_error_back(pending);
    return state;
}
