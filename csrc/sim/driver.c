/* The symbols of libcuda.so.1. Every other driver function is found through cuGetProcAddress. */
#include "sim.h"

#include <dlfcn.h>

enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

StreamMirror stream_mirrors[MAX_STREAMS];
_Thread_local ThreadMirror thread_mirror;
atomic_bool mirror_is_valid;

const StreamMirror *find_stream(uintptr_t handle)
{
    const ThreadMirror *thread = &thread_mirror;
    if (!mirror_is_valid || thread->in_callback)
        return NULL;
    if (handle <= LEGACY_STREAM)
        handle = thread->legacy;
    else if (handle == PER_THREAD_STREAM)
        handle = thread->own_stream;

    uintptr_t offset = handle - (uintptr_t)stream_mirrors;
    if (offset >= sizeof stream_mirrors || offset % sizeof(StreamMirror) != 0)
        return NULL;
    const StreamMirror *stream = &stream_mirrors[offset / sizeof(StreamMirror)];
    return stream->id != 0 ? stream : NULL;
}

bool enter_from_c(CCall *call)
{
    if (python_is_exiting() && !PyGILState_GetThisThreadState())
        return false;
    call->gil = PyGILState_Ensure();
    call->pending = set_error_aside();
    /* An earlier Ctrl-C does not fail a real driver's call, so it waits until this one is over. */
    call->interrupted = PyErr_CheckSignals() < 0 && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    if (call->interrupted)
        PyErr_Clear();
    else if (PyErr_Occurred())
        PyErr_WriteUnraisable(NULL);
    return true;
}

int return_to_c(CCall *call, int status)
{
    if (PyErr_Occurred()) {
        if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
            PyErr_SetInterrupt();
        else if (!python_is_exiting())
            PyErr_WriteUnraisable(NULL);
        PyErr_Clear();
        status = python_is_exiting() ? DEINITIALIZED : UNKNOWN;
    }
    if (call->interrupted)
        PyErr_SetInterrupt();
    bring_error_back(call->pending);
    PyGILState_Release(call->gil);
    return status;
}

/* Hands a call of an exported symbol to the model. */
static int forward(const char *name, const char *format, ...)
{
    CCall call;
    if (!model_is_attached())
        return NOT_INITIALIZED;
    if (!enter_from_c(&call))
        return DEINITIALIZED;

    va_list args;
    va_start(args, format);
    int status = ask_model(name, Py_VaBuildValue(format, args));
    va_end(args);
    return return_to_c(&call, status);
}

/* Only cuda-bindings can pass an exception on to Python, so it gets functions of its own. */
static bool is_in_cuda_bindings(void *code)
{
    Dl_info library;
    return dladdr(code, &library) && strstr(library.dli_fname, "/cuda/bindings/");
}

#define WORD(value) ((unsigned long long)(uintptr_t)(value))

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found)
{
    return forward("cuGetProcAddress", "(sKiKKi)", name, WORD(function), version, WORD(flags),
                   WORD(found), is_in_cuda_bindings(__builtin_return_address(0)));
}

int cuInit(unsigned flags)
{
    return forward("cuInit", "(I)", flags);
}

int cuDriverGetVersion(int *version)
{
    return forward("cuDriverGetVersion", "(K)", WORD(version));
}

int cuGetErrorName(int status, const char **name)
{
    return forward("cuGetErrorName", "(iK)", status, WORD(name));
}

int cuGetErrorString(int status, const char **text)
{
    return forward("cuGetErrorString", "(iK)", status, WORD(text));
}

int cuDeviceGetCount(int *count)
{
    return forward("cuDeviceGetCount", "(K)", WORD(count));
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    return forward("cuDevicePrimaryCtxGetState", "(iKK)", device, WORD(flags), WORD(active));
}

int cuStreamGetId(uintptr_t handle, unsigned long long *id)
{
    const StreamMirror *stream = find_stream(handle);
    if (!stream || !id || stream->state != NOT_CAPTURING)
        return forward("cuStreamGetId", "(KK)", WORD(handle), WORD(id));
    *id = stream->id;
    return SUCCESS;
}

static bool mirrored_capture_info(uintptr_t handle, int *status, uint64_t *id, uintptr_t *graph)
{
    const StreamMirror *stream = find_stream(handle);
    if (!stream || !status)
        return false;
    int state = stream->state;
    if (state != NOT_CAPTURING && state != CAPTURING)
        return false;
    *status = state;
    if (state == CAPTURING && id)
        *id = stream->capture_id;
    if (state == CAPTURING && graph)
        *graph = stream->graph;
    return true;
}

int cuStreamIsCapturing(uintptr_t handle, int *status)
{
    if (mirrored_capture_info(handle, status, NULL, NULL))
        return SUCCESS;
    return forward("cuStreamIsCapturing", "(KK)", WORD(handle), WORD(status));
}

int cuStreamGetCaptureInfo_v3(uintptr_t handle, int *status, uint64_t *id, uintptr_t *graph,
                              void **nodes, void **edges, size_t *count)
{
    if (!nodes && !edges && !count && mirrored_capture_info(handle, status, id, graph))
        return SUCCESS;
    return forward("cuStreamGetCaptureInfo", "(KKKKKKK)", WORD(handle), WORD(status), WORD(id),
                   WORD(graph), WORD(nodes), WORD(edges), WORD(count));
}

int cuStreamGetCaptureInfo_v2(uintptr_t handle, int *status, uint64_t *id, uintptr_t *graph,
                              void **nodes, size_t *count)
{
    if (!nodes && !count && mirrored_capture_info(handle, status, id, graph))
        return SUCCESS;
    return cuStreamGetCaptureInfo_v3(handle, status, id, graph, nodes, NULL, count);
}
