/* The clock, the open captures, and news of graphs that are gone. */
#include "python.h"
#include "../runtime/captures.h"

static PyObject *tick(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    runtime_lock();
    Epoch ended = heap.now++;
    runtime_unlock();
    return PyLong_FromUnsignedLong(ended);
}

static PyObject *set_capture_open(PyObject *UNUSED(module), PyObject *arguments)
{
    Place place;
    int open;

    if (!PyArg_ParseTuple(arguments, "O&p", convert_place, &place, &open))
        return NULL;
    Stack *stack = stack_of_caller();
    runtime_lock();
    thread_get(place.device); /* so that `current_streams` knows the thread to be alive */
    bool done = true;
    if (open)
        done = capture_open(place, stack);
    else
        capture_close(place, stack);
    stack_release(stack);
    runtime_unlock();
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *list_open_captures(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    Rows rows = {0};

    runtime_lock();
    const OpenCapture *open = open_captures.items;
    for (size_t i = 0; i < open_captures.count; i++)
        ADD_ROW(&rows, open[i].capture, open[i].thread);
    runtime_unlock();
    return rows_to_list(&rows, 2);
}

static PyObject *scan_on_free(PyObject *UNUSED(module), PyObject *argument)
{
    uint64_t capture;

    if (!PyArg_Parse(argument, "k", &capture))
        return NULL;
    runtime_lock();
    capture_scan_on_free(capture);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *watch_graph(PyObject *UNUSED(module), PyObject *argument)
{
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
    intptr_t stream;
    void *graph, *object;

    if (!PyArg_Parse(argument, "n", &stream) || !require_driver())
        return NULL;
    GraphToken *token = calloc(1, sizeof *token);
    if (!token)
        return PyErr_NoMemory();
    int status = driver_capture(stream, &token->capture, &graph);
    if (status ||
        (status = driver.create_user_object(&object, token, graph_gone, 1, NO_DESTRUCTOR_SYNC)))
        free(token);
    else
        status = driver.retain_user_object(graph, object, 1, MOVE);
    return check_driver(status) ? Py_NewRef(Py_None) : NULL;
}

/* Makes an empty capture, and returns its id as `Place` stores it. This is one call, so that no
 * finalizer and no Ctrl-C can come while the capture is open. */
static PyObject *capture_nothing(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    enum { NON_BLOCKING = 1, RELAXED = 2, TRIES = 3 };
    intptr_t stream;
    uint64_t capture = 0;
    void *graph = NULL;

    if (!require_driver() || !check_driver(driver.create_stream(&stream, NON_BLOCKING)))
        return NULL;
    if (!driver.begin_capture(stream, RELAXED)) {
        driver_capture(stream, &capture, NULL);
        for (int i = 0; i < TRIES && driver.end_capture(stream, &graph); i++)
            continue;
    }
    if (graph)
        driver.destroy_graph(graph);
    return check_driver(driver.destroy_stream(stream)) ? PyLong_FromUnsignedLong(capture) : NULL;
}

static PyObject *collect_gone_graphs(PyObject *UNUSED(module), PyObject *set)
{
    for (GraphToken *token = graphs_take_gone(), *next; token; token = next) {
        PyObject *capture = PyErr_Occurred() ? NULL : PyLong_FromUnsignedLong(token->capture);
        next = token->next;
        if (capture && PySet_Add(set, capture) == 0)
            free(token);
        else
            graph_gone(token); /* Queue it again for the next call. */
        Py_XDECREF(capture);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *threads_alive(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    long count = 0;

    runtime_lock();
    for (const Thread *thread = threads; thread; thread = thread->next)
        count += thread->serial && thread != this_thread;
    runtime_unlock();
    return PyLong_FromLong(count);
}

PyMethodDef capture_functions[] = {
    {"threads_alive", threads_alive, METH_NOARGS, NULL},
    {"capture_nothing", capture_nothing, METH_NOARGS, NULL},
    {"tick", tick, METH_NOARGS, NULL},
    {"set_capture_open", set_capture_open, METH_VARARGS, NULL},
    {"open_captures", list_open_captures, METH_NOARGS, NULL},
    {"scan_on_free", scan_on_free, METH_O, NULL},
    {"watch_graph", watch_graph, METH_O, NULL},
    {"collect_gone_graphs", collect_gone_graphs, METH_O, NULL},
    {NULL},
};
