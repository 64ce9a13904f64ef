/* Ways to wrap and call functions that Python code cannot provide by itself. */
#include "python.h"

/* Sets an attribute of an extension type, such as CuPy's `Graph`, which `setattr` refuses to do. */
static PyObject *replace_attribute(PyObject *UNUSED(module), PyObject *arguments)
{
    PyTypeObject *type;
    PyObject *name, *value;

    if (!PyArg_ParseTuple(arguments, "O!UO", &PyType_Type, &type, &name, &value) ||
        PyDict_SetItem(type->tp_dict, name, value) < 0)
        return NULL;
    PyType_Modified(type);
    Py_RETURN_NONE;
}

/* Takes `method, after, *arguments`. Calls the method, and then `after` with the result and the
 * same arguments. It is in C so as to add no Python frame between the method and its caller. */
static PyObject *call_then(PyObject *UNUSED(module), PyObject *const *arguments, Py_ssize_t count,
                           PyObject *keywords)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "expected a method, and what to call after it");
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 2, count - 2, keywords);
    PyObject *after = result ? PyMethod_New(arguments[1], result) : NULL;
    PyObject *ignored =
        after ? PyObject_Vectorcall(after, arguments + 2, count - 2, keywords) : NULL;

    if (!ignored)
        Py_CLEAR(result);
    Py_XDECREF(after), Py_XDECREF(ignored);
    return result;
}

static PyObject *as_method(PyObject *UNUSED(module), PyObject *callable)
{
    return PyInstanceMethod_New(callable);
}

/* Calls `step` and then `settle`, which is retried after every Ctrl-C and once after an ordinary
 * exception. It raises the first error. */
static PyObject *run_and_settle(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *step, *settle, *type, *value, *traceback;
    int errors_left = 2;

    if (!PyArg_ParseTuple(arguments, "OO", &step, &settle))
        return NULL;
    Py_XDECREF(PyObject_CallNoArgs(step));
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = NULL;
    while (errors_left && !(result = PyObject_CallNoArgs(settle))) {
        errors_left -= PyErr_ExceptionMatches(PyExc_Exception);
        if (type)
            PyErr_Clear();
        else
            PyErr_Fetch(&type, &value, &traceback);
    }
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    return type ? NULL : Py_NewRef(Py_None);
}

PyMethodDef call_functions[] = {
    {"replace_attribute", replace_attribute, METH_VARARGS, NULL},
    {"call_then", _PyCFunction_CAST(call_then), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"as_method", as_method, METH_O, NULL},
    {"run_and_settle", run_and_settle, METH_VARARGS, NULL},
    {NULL},
};
