/* The native half of the simulated device.
 *
 * The model is Python. This library is its C interface: it gives C callers function pointers, runs
 * one call at a time, and answers the few questions that an allocator asks on every allocation
 * from a mirror that the model keeps up to date. Its soname is libcuda.so.1, so once it is loaded
 * it is the CUDA driver of the process. That is also why its state is global.
 */
#ifndef SIM_H
#define SIM_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { SUCCESS = 0, NOT_INITIALIZED = 3, DEINITIALIZED = 4, UNKNOWN = 999 };

/* The mirror (driver.c) */

enum { MAX_STREAMS = 1 << 18 };
enum { NOT_CAPTURING = 0, CAPTURING = 1 }; /* Any other state is the model's to answer. */

/* A stream's handle is the address of its entry. */
typedef struct {
    _Atomic uint64_t id; /* 0 once destroyed */
    _Atomic uint64_t capture_id;
    _Atomic uintptr_t graph;
    _Atomic int state;
} StreamMirror;

typedef struct {
    int device;
    bool in_callback;     /* where CUDA calls are forbidden, so the model must see them */
    uintptr_t legacy;     /* the legacy stream of the current context, or 0 */
    uintptr_t own_stream; /* the per-thread default stream in that context, or 0 */
} ThreadMirror;

extern StreamMirror stream_mirrors[MAX_STREAMS];
extern _Thread_local ThreadMirror thread_mirror;
extern atomic_bool mirror_is_valid;

/* The entry of a live stream, or NULL if only the model can say what the handle means. */
const StreamMirror *find_stream(uintptr_t handle);

/* Calls into the model (module.c). call_locked and ask_model need an attached thread state. */

/* Calls `function` under the simulator's lock. `kwargs` may be NULL. */
PyObject *call_locked(PyObject *function, PyObject *args, PyObject *kwargs);

/* Calls the model's version of a function written in C. Steals `args`, which may be NULL after
 * an error. Returns the result as an int, or -1 with an exception set. */
int ask_model(const char *name, PyObject *args);

bool model_is_attached(void);
bool python_is_exiting(void);

/* Function pointers for Python callables (runtime.c) */

PyObject *make_pointer(PyObject *module, PyObject *args);
PyObject *redirect_capsule(PyObject *module, PyObject *args);
PyObject *capsule_signature(PyObject *module, PyObject *capsule);
int get_device(int skip_dispatch);
int stream_is_capturing(intptr_t stream, int skip_dispatch);

/* A destructor may call CUDA while an exception is on its way up. */
typedef struct {
    PyObject *type, *value, *traceback;
} PendingError;

static inline PendingError set_error_aside(void)
{
    PendingError error;
    PyErr_Fetch(&error.type, &error.value, &error.traceback);
    return error;
}

/* Puts the error back, unless a newer one has been raised since. */
static inline void bring_error_back(PendingError error)
{
    PendingError newer = set_error_aside();
    PendingError kept = newer.type ? newer : error, dropped = newer.type ? error : newer;
    Py_XDECREF(dropped.type);
    Py_XDECREF(dropped.value);
    Py_XDECREF(dropped.traceback);
    PyErr_Restore(kept.type, kept.value, kept.traceback);
}

/* A call from C, on any thread, which can take a status but no exception (driver.c) */

typedef struct {
    PyGILState_STATE gil;
    PendingError pending;
    bool interrupted;
} CCall;

/* Attaches a thread state. Returns false if Python is too far into its exit for that. */
bool enter_from_c(CCall *call);

/* Undoes enter_from_c. Returns `status`, or an error status if an exception was raised since. */
int return_to_c(CCall *call, int status);

#pragma GCC visibility pop

#endif
