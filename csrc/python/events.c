/* Destructors run on any thread, inside the collector, during a capture, after a fork and at exit.
 * What they cannot finish in the runtime they queue, and the slow path is called from here.
 *
 * A thread that has not been seen to call CUDA may be running a host function, which must not. Its
 * work goes to the main thread.
 */
#include "python.h"

bool dormant, events_scheduled;
_Thread_local bool thread_calls_cuda;
static PyObject *handler;

void call_from_destructor(PyObject *callback, const char *format, ...)
{
    PyObject *type, *value, *traceback;
    va_list values;

    PyErr_Fetch(&type, &value, &traceback);
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = arguments ? PyObject_Call(callback, arguments, NULL) : NULL;
    if (!result)
        PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
    Py_XDECREF(arguments);
    PyErr_Restore(type, value, traceback);
}

static void abandon_own_frees(void)
{
    runtime_lock();
    deferred_abandon();
    runtime_unlock();
}

static int process_on_main_thread(void *UNUSED(nothing))
{
    STORE(events_scheduled, false);
    if (python_reachable())
        call_from_destructor(handler, "(i)", -1);
    return 0;
}

void events_process_later(void)
{
    abandon_own_frees();
    if (handler && python_reachable() &&
        !__atomic_exchange_n(&events_scheduled, true, __ATOMIC_RELAXED) &&
        Py_AddPendingCall(process_on_main_thread, NULL) < 0)
        STORE(events_scheduled, false);
}

void events_process(int device)
{
    if (handler && destructor_may_call_cuda() && python_reachable()) {
        call_from_destructor(handler, "(i)", device);
        abandon_own_frees(); /* The handler may have been interrupted. */
    } else {
        events_process_later();
    }
}

static PyObject *set_event_handler(PyObject *UNUSED(module), PyObject *function)
{
    Py_XSETREF(handler, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *notify(PyObject *UNUSED(module), PyObject *argument)
{
    int device;

    if (!PyArg_Parse(argument, "i", &device))
        return NULL;
    events_process(device);
    Py_RETURN_NONE;
}

static PyObject *go_dormant(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    STORE(dormant, true);
    Py_RETURN_NONE;
}

PyMethodDef event_functions[] = {
    {"set_event_handler", set_event_handler, METH_O, NULL},
    {"notify", notify, METH_O, NULL},
    {"go_dormant", go_dormant, METH_NOARGS, NULL},
    {NULL},
};
