/* The functions that PyTorch's pluggable allocator calls, from any thread, with or without the GIL.
 *
 * A hit and a free need only the runtime's lock. All else takes the GIL, never under that lock, and
 * calls the function of the same name in allocator/_clients/torch/callbacks.py.
 */
#include "clients.h"
#include "../runtime/table.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>

static struct {
    PyObject *callbacks;
    RoutesObject *pool;  /* the installed allocator's default pool */
    bool driver_started; /* Once this is set, `driver` may be read without the GIL. */
    Table blocks;
} client;

/* Entering Python */

/* Once Python is exiting, taking the GIL would end any thread but the main one. */
static bool may_enter_python(void)
{
    return python_reachable() ||
           (!LOAD(dormant) && syscall(SYS_gettid) == getpid() && PyGILState_GetThisThreadState());
}

static PyGILState_STATE enter_python(void)
{
    if (!may_enter_python())
        torch_throw(torch_error_new("the allocator cannot be used after a fork or at exit"), false);
    return PyGILState_Ensure();
}

/* Throws the Python exception, if there is one, as PyTorch's. */
static void leave_python(PyGILState_STATE gil)
{
    PyObject *type, *value, *traceback;
    const char *message = "the allocator failed, and could not say why";
    int out_of_memory = false;

    if (LIKELY(!PyErr_Occurred())) {
        PyGILState_Release(gil);
        return;
    }
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *description = PyObject_CallMethod(client.callbacks, "describe", "(O)", value);
    if (!description || !PyArg_ParseTuple(description, "yp", &message, &out_of_memory))
        PyErr_Clear();
    void *error = torch_error_new(message);
    Py_XDECREF(description);
    Py_XDECREF(traceback);
    Py_XDECREF(value);
    if (PyErr_GivenExceptionMatches(type, PyExc_KeyboardInterrupt))
        /* Without this, code that catches RuntimeError would swallow the interrupt. */
        PyErr_SetInterrupt();
    Py_DECREF(type);
    PyGILState_Release(gil);
    torch_throw(error, out_of_memory);
}

#define CALL_PYTHON(...) \
    do { \
        PyGILState_STATE gil = enter_python(); \
        Py_XDECREF(PyObject_CallMethod(client.callbacks, __VA_ARGS__)); \
        leave_python(gil); \
    } while (0)

/* Allocating and freeing */

static inline RoutesObject *default_pool(void)
{
    return __atomic_load_n(&client.pool, __ATOMIC_ACQUIRE);
}

/* A stream may not answer a thread with no context, which only the slow path provides. */
static inline Block *take_cached(RoutesObject *pool, size_t size, int device, intptr_t stream,
                                 bool with_stack)
{
    Place place;

    if (UNLIKELY(!__atomic_load_n(&client.driver_started, __ATOMIC_ACQUIRE) ||
                 size > HEAP_SIZE_MAX || place_find(&place, device, stream)))
        return NULL;
    return pool_alloc(&pool->routes, size, &place, false, with_stack ? stack_of_caller() : NULL);
}

/* PyTorch names the stream of the allocation, which may be gone by now, so it is never asked. */
static inline void free_block(Block *block, int device)
{
    if (UNLIKELY(pool_free(block, &(Place){device, NO_STREAM, 0})))
        events_process_later();
}

static Block *take_or_serve(size_t size, int device, intptr_t stream)
{
    RoutesObject *pool = pool_in_context(default_pool());
    Block *block = take_cached(pool, size, device, stream, true);

    scope_note();
    thread_calls_cuda = true;
    if (!block) {
        PyObject *handle =
            PyObject_CallMethod(client.callbacks, "serve", "Okin", pool, size, device, stream);
        if (handle && (block = block_claim(handle)))
            __atomic_store_n(&client.driver_started, true, __ATOMIC_RELEASE);
        Py_XDECREF(handle);
    }
    return block;
}

static Block *take_traced(size_t size, int device, intptr_t stream)
{
    PyObject *type, *value, *traceback;
    PyObject *finish =
        PyObject_CallMethod(client.callbacks, "begin_request", "kin", size, device, stream);

    if (!finish)
        return NULL;
    Block *block = take_or_serve(size, device, stream);
    runtime_lock();
    uint64_t address = block ? block_address(block) : 0;
    runtime_unlock();
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallFunction(finish, "k", address));
    Py_DECREF(finish);
    if (type)
        PyErr_Restore(type, value, traceback);
    else if (block && PyErr_Occurred())
        free_block(block, device); /* The caller throws. */
    return block;
}

static __attribute__((noinline)) Block *take_with_gil(size_t size, int device, intptr_t stream)
{
    PyGILState_STATE gil = enter_python();
    bool is_traced = LOAD(history.is_traced) && python_reachable();
    Block *block = (is_traced ? take_traced : take_or_serve)(size, device, stream);

    if (LOAD(history.dead))
        stacks_collect();
    leave_python(gil);
    return block;
}

static uint64_t allocate(size_t size, int device, intptr_t stream)
{
    if (UNLIKELY(!size))
        return 0;

    RoutesObject *pool = pool_as_noted(default_pool());
    bool needs_gil = !pool || LOAD(records_stacks);
    Block *block = UNLIKELY(needs_gil) ? NULL : take_cached(pool, size, device, stream, false);
    uint64_t address = LIKELY(block) ? block_address(block) : 0;
    if (UNLIKELY(!block)) {
        block = take_with_gil(size, device, stream);
        address = array_in(block).offset;
    }

    runtime_lock();
    if (UNLIKELY(!table_add(&client.blocks, address, block)))
        address = 0;
    runtime_unlock();
    if (UNLIKELY(!address)) {
        free_block(block, device);
        torch_throw(torch_error_new("the host is out of memory"), false);
    }
    return address;
}

/* A thread that has never run Python has no line to name, and is not made to wait for the GIL. */
static __attribute__((noinline)) void free_guarded(Block *block, int device)
{
    if (!python_reachable() || !PyGILState_GetThisThreadState()) {
        free_block(block, device);
        return;
    }
    PyGILState_STATE gil = PyGILState_Ensure();
    guard_tell(block, "note_free");
    python_free(block, &(Place){device, NO_STREAM, 0});
    PyGILState_Release(gil);
}

static void deallocate(uint64_t address, size_t UNUSED(size), int device, intptr_t UNUSED(stream))
{
    runtime_lock();
    Block *block = table_remove(&client.blocks, address);
    bool is_guarded = LIKELY(block) && UNLIKELY(block->streams) && guard_of(block);
    runtime_unlock();
    if (UNLIKELY(is_guarded))
        free_guarded(block, device);
    else if (LIKELY(block))
        free_block(block, device);
}

/* Hooks */

typedef struct {
    unsigned long long first, second;
} GraphPoolId;

static void record_stream(uint64_t address, intptr_t stream)
{
    CALL_PYTHON("record_stream", "kn", address, stream);
}

static void empty_cache(void)
{
    CALL_PYTHON("empty_cache", NULL);
}

static void set_memory_fraction(double fraction, int device)
{
    CALL_PYTHON("set_memory_fraction", "di", fraction, device);
}

/* PyTorch passes a filter after the id. It is left undeclared, since the caller destroys it. */
static void begin_graph_pool(int device, GraphPoolId id)
{
    CALL_PYTHON("begin_graph_pool", "i(KK)", device, id.first, id.second);
}

/* PyTorch's destructors call this too, so it never throws. */
static void end_graph_pool(int device, GraphPoolId id)
{
    if (!python_reachable())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *callback = PyObject_GetAttrString(client.callbacks, "end_graph_pool");
    if (callback)
        call_from_destructor(callback, "(i(KK))", device, id.first, id.second);
    Py_XDECREF(callback);
    PyGILState_Release(gil);
}

/* Methods of the pluggable allocator that have no hook. Each takes the object first. */

static struct {
    int (*copy)(void *, void *dst, int to, const void *src, int from, size_t, intptr_t, bool);
    void (*enable_peer)(void *, int8_t user, int8_t owner);
    int (*copy_peer)(void *dst, int to, const void *src, int from, size_t, intptr_t stream);
} original;

/* A plain copy cannot take mapped memory between devices that lack peer access. */
static int copy(void *self, void *dst, int to, const void *src, int from, size_t size,
                intptr_t stream, bool are_peers)
{
    if (to != from && !are_peers)
        return original.copy_peer(dst, to, src, from, size, stream);
    return original.copy(self, dst, to, src, from, size, stream, are_peers);
}

static void enable_peer(void *self, int8_t user, int8_t owner)
{
    original.enable_peer(self, user, owner);
    CALL_PYTHON("admit_peer", "ii", owner, user);
}

/* For the client's Python half */

/* Gives the object a virtual table of its own, since its class's is read-only. */
static PyObject *torch_override_methods(PyObject *UNUSED(module), PyObject *arguments)
{
    unsigned long object, plain_copy, plain_enable_peer, copy_peer;
    const ElfW(Sym) *symbol = NULL;
    Dl_info found;

    if (!PyArg_ParseTuple(arguments, "kkkk", &object, &plain_copy, &plain_enable_peer, &copy_peer))
        return NULL;
    void ***methods = (void ***)object;
    if (!dladdr1(*methods, &found, (void **)&symbol, RTLD_DL_SYMENT) || !symbol)
        Py_RETURN_NONE;
    void **shared = found.dli_saddr, **own = malloc(symbol->st_size);
    if (!own)
        return PyErr_NoMemory();
    original.copy = (void *)plain_copy;
    original.enable_peer = (void *)plain_enable_peer;
    original.copy_peer = (void *)copy_peer;
    for (size_t i = 0; i < symbol->st_size / sizeof *own; i++)
        own[i] = shared[i] == original.copy          ? (void *)copy
                 : shared[i] == original.enable_peer ? (void *)enable_peer
                                                     : shared[i];
    *methods = own + (*methods - shared);
    Py_RETURN_NONE;
}

static PyObject *bind_torch(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *callbacks, *symbols;

    if (!PyArg_ParseTuple(arguments, "OO!", &callbacks, &PyTuple_Type, &symbols) ||
        !torch_errors_bind(symbols))
        return NULL;
    client.callbacks = Py_NewRef(callbacks);
    runtime_use_mutex();
    runtime_lock();
    host_use_allocator(calloc, free); /* Under tracemalloc, Python's would take the GIL. */
    runtime_unlock();
    return Py_BuildValue("nn{snsnsnsnsn}", allocate, deallocate, "set_record_stream_fn",
                         record_stream, "set_reset_fn", empty_cache, "set_memory_fraction_fn",
                         set_memory_fraction, "set_begin_allocate_to_pool", begin_graph_pool,
                         "set_end_allocate_to_pool_fn", end_graph_pool);
}

/* The previous pool is never released, since a thread without the GIL may be using it. */
static PyObject *torch_use_pool(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *pool;

    if (!PyArg_ParseTuple(arguments, "O!", types.routes, &pool))
        return NULL;
    __atomic_store_n(&client.pool, (RoutesObject *)Py_NewRef(pool), __ATOMIC_RELEASE);
    Py_RETURN_NONE;
}

PyMethodDef torch_functions[] = {
    {"bind_torch", bind_torch, METH_VARARGS, NULL},
    {"torch_override_methods", torch_override_methods, METH_VARARGS, NULL},
    {"torch_use_pool", torch_use_pool, METH_VARARGS, NULL},
    {NULL},
};
