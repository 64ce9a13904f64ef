/* Fences, and what Python's clients report of streams. A stream is named by its device and key. */
#include "../runtime/fences.h"
#include "python.h"

#include <sched.h>

static pthread_key_t native_thread;

static int let_others_run(void)
{
    if (!python_reachable() || driver_is_interrupted())
        return false;
    PyThreadState *state = PyGILState_Check() ? PyEval_SaveThread() : NULL;
    sched_yield();
    if (state)
        PyEval_RestoreThread(state);
    return true;
}

/* The driver may have forgotten the thread already, so its streams cannot be asked. */
static void end_native_thread(void *UNUSED(nothing))
{
    runtime_lock();
    thread_end(false);
    runtime_unlock();
}

/* After a fork and at exit, a thread's state is cleared by another thread, which must not be ended
 * in its place. */
static void end_python_thread(PyObject *capsule)
{
    runtime_lock();
    if (PyCapsule_GetPointer(capsule, NULL) == this_thread && python_reachable())
        thread_end(driver.query_stream);
    runtime_unlock();
}

static int watch_thread(void)
{
    PyObject *type, *value, *traceback;

    if (!python_reachable())
        return 0;
    if (!PyGILState_GetThisThreadState())
        return pthread_setspecific(native_thread, this_thread);
    PyGILState_STATE gil = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *state = PyThreadState_GetDict(), *capsule = PyCapsule_New(this_thread, NULL, NULL);
    if (state && capsule && PyDict_SetItemString(state, "allocator.thread", capsule) == 0)
        PyCapsule_SetDestructor(capsule, end_python_thread);
    Py_XDECREF(capsule);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    return 0;
}

void streams_bind(void)
{
    pthread_key_create(&native_thread, end_native_thread);
    runtime_yield = let_others_run;
    on_new_thread = watch_thread;
}

static PyObject *fence(PyObject *UNUSED(module), PyObject *arguments)
{
    Fence fence = {.is_current = true};
    Place place;

    if (!PyArg_ParseTuple(arguments, "iO&", &fence.scope, convert_place, &place) ||
        !require_driver())
        return NULL;
    runtime_lock();
    fence.device = place.device;
    fence.own = stream_find(place.device, place.stream);
    if (fence.own || fence.scope > ASK_LAST)
        fence_run(&fence);
    runtime_unlock();
    return check_driver(fence.error) ? PyLong_FromLong(fence.found) : NULL;
}

static PyObject *unfinished_streams(PyObject *UNUSED(module), PyObject *argument)
{
    Epoch epoch;
    Rows rows = {0};

    if (!PyArg_Parse(argument, "k", &epoch))
        return NULL;
    runtime_lock();
    for (Link *link = active_streams.next; link != &active_streams; link = link->next) {
        const Stream *stream = OWNER_OF(Stream, active, link);
        if (stream->done < epoch)
            ADD_ROW(&rows, stream->device, stream->key, queue_length(&stream->marks),
                    queue_length(&stream->holds));
    }
    runtime_unlock();
    return rows_to_list(&rows, 4);
}

static PyObject *list_streams(PyObject *UNUSED(module), PyObject *argument)
{
    Epoch since;
    Rows rows = {0};

    if (!PyArg_Parse(argument, "k", &since))
        return NULL;
    runtime_lock();
    for (StreamKind kind = 0; kind < KIND_COUNT; kind++) {
        const Link *ring = &streams_by_kind[kind].ring;
        for (Link *link = ring->next; link && link != ring; link = link->next) {
            const Stream *stream = OWNER_OF(Stream, peers, link);
            if (kind == KIND_TRACKED || (kind == KIND_OTHER && !stream->key))
                ADD_ROW(&rows, stream->device, stream->key,
                        stream_busy_within(stream, since, HEAP_NEVER - 1));
        }
    }
    runtime_unlock();
    return rows_to_list(&rows, 3);
}

static PyObject *any_stream_captures(PyObject *UNUSED(module), PyObject *argument)
{
    int device;

    if (!PyArg_Parse(argument, "i", &device) || !require_driver())
        return NULL;
    runtime_lock();
    bool found = fence_finds_capture(device);
    runtime_unlock();
    return PyBool_FromLong(found);
}

static void change_ban(void *device_plus_one, int count)
{
    runtime_lock();
    fence_ban((intptr_t)device_plus_one - 1, count);
    runtime_unlock();
}

static void lift_ban(PyObject *capsule)
{
    change_ban(PyCapsule_GetPointer(capsule, NULL), -1);
}

static int convert_device(PyObject *number, void *result)
{
    int *device = result;

    return PyArg_Parse(number, "i", device) &&
           ((0 <= *device && *device < MAX_DEVICES) ||
            PyErr_Format(PyExc_ValueError, "there is no device %d", *device));
}

static PyObject *ban_fences(PyObject *UNUSED(module), PyObject *argument)
{
    int device;
    PyObject *ban = NULL;

    if (convert_device(argument, &device) &&
        (ban = PyCapsule_New((void *)(intptr_t)(device + 1), NULL, lift_ban)))
        change_ban(PyCapsule_GetPointer(ban, NULL), 1);
    return ban;
}

static PyObject *note_sync(PyObject *UNUSED(module), PyObject *arguments)
{
    int device;
    Epoch epoch;

    if (!PyArg_ParseTuple(arguments, "O&k", convert_device, &device, &epoch))
        return NULL;
    runtime_lock();
    fence_note_sync(device, epoch);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *track_stream(PyObject *UNUSED(module), PyObject *arguments)
{
    int device, attached = false, permanent = false;
    int64_t key;

    if (!PyArg_ParseTuple(arguments, "il|pp", &device, &key, &attached, &permanent))
        return NULL;
    runtime_lock();
    Stream *stream = key ? stream_track(device, key) : stream_get(device, key);
    if (stream && (stream->attached |= attached) && permanent && !stream->permanent) {
        stream->permanent = true;
        stream_add_users(stream, 1);
    }
    if (stream) /* It may have work from before it was tracked. */
        stream_touch(stream, NULL);
    runtime_unlock();
    return stream ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *is_tracked(PyObject *UNUSED(module), PyObject *argument)
{
    int64_t key;

    if (!PyArg_Parse(argument, "l", &key))
        return NULL;
    runtime_lock();
    bool found = stream_tracked(key);
    runtime_unlock();
    return PyBool_FromLong(found);
}

static PyObject *end_stream(PyObject *UNUSED(module), PyObject *argument)
{
    int64_t key;

    if (!PyArg_Parse(argument, "l", &key) || !require_driver())
        return NULL;
    runtime_lock();
    Stream *stream = stream_tracked(key);
    bool ended = !stream || stream_end(stream, false);
    runtime_unlock();
    return PyBool_FromLong(ended);
}

static PyObject *name_stream(PyObject *UNUSED(module), PyObject *arguments)
{
    int device;
    int64_t key;

    if (!PyArg_ParseTuple(arguments, "il", &device, &key))
        return NULL;
    runtime_lock();
    stream_name(device, key);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *leave_external_streams(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    runtime_lock();
    streams_leave_external(true);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *current_streams(PyObject *UNUSED(module), PyObject *argument)
{
    int64_t serial;
    Rows rows = {0};

    if (!PyArg_Parse(argument, "l", &serial))
        return NULL;
    runtime_lock();
    const Thread *thread = threads;
    while (thread && thread->serial != serial)
        thread = thread->next;
    for (size_t i = 0; thread && i < thread->current.count; i++) {
        const Current *entry = (Current *)thread->current.items + i;
        ADD_ROW(&rows, entry->device, entry->stream ? entry->stream->key : 0);
    }
    runtime_unlock();
    return thread ? rows_to_list(&rows, 2) : Py_NewRef(Py_None);
}

static PyObject *forget_streams(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    runtime_lock();
    streams_forget();
    runtime_unlock();
    Py_RETURN_NONE;
}

PyMethodDef stream_functions[] = {
    {"fence", fence, METH_VARARGS, NULL},
    {"unfinished_streams", unfinished_streams, METH_O, NULL},
    {"list_streams", list_streams, METH_O, NULL},
    {"any_stream_captures", any_stream_captures, METH_O, NULL},
    {"ban_fences", ban_fences, METH_O, NULL},
    {"note_sync", note_sync, METH_VARARGS, NULL},
    {"track_stream", track_stream, METH_VARARGS, NULL},
    {"is_tracked", is_tracked, METH_O, NULL},
    {"end_stream", end_stream, METH_O, NULL},
    {"name_stream", name_stream, METH_VARARGS, NULL},
    {"leave_external_streams", leave_external_streams, METH_NOARGS, NULL},
    {"current_streams", current_streams, METH_O, NULL},
    {"forget_streams", forget_streams, METH_NOARGS, NULL},
    {NULL},
};
