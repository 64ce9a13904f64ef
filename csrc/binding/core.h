/* The binding: the callable that CuPy calls, the block object whose destructor frees, and handles
 * through which the Python layers drive the heap.
 *
 * One lock guards the heap. With a GIL it is the GIL, since nothing done under the lock can let go
 * of it. Under the lock, never call Python, drop a last reference or enter the driver.
 */
#ifndef ALLOCATOR_CORE_H
#define ALLOCATOR_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "../heap/heap.h"
#include "history.h"

#define UNUSED(name) name __attribute__((unused))
#define FINAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)
#define HANDLE_TYPE (FINAL_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

typedef struct {
    PyObject_HEAD
    PyObject *parent;
    PyObject *owner; /* what the callbacks are told about */
    int device;
    uint32_t pool_id;
    uint64_t max_cache;
    char overdue; /* there may be something to give back that no free will bring to light */
    uint64_t misses;
    Account account;
} AccountObject;

typedef struct {
    PyObject_HEAD
    AccountObject *account;
    Arena *arena;
    uint64_t stream_id; /* if not 0, the driver's id of the stream that its handle must name */
} ArenaObject;

/* While it is in the heap, the heap holds a reference to it, and it holds one to its account. So
 * no destructor can free device memory: only `remove` lets go of `memory`. */
typedef struct {
    PyObject_HEAD
    PyObject *memory;
    int64_t stream;
    bool expandable;
    Segment segment;
} SegmentObject;

#define OBJECT_OF(type, member, pointer) ((type *)((char *)(pointer) - offsetof(type, member)))
#define ACCOUNT_OBJECT(pointer) OBJECT_OF(AccountObject, account, pointer)
#define SEGMENT_OBJECT(pointer) OBJECT_OF(SegmentObject, segment, pointer)

/* Where the calling thread's work goes. */
typedef struct {
    int device;
    int64_t stream;   /* a handle; 0 for the legacy stream; -thread for a per-thread stream */
    uint64_t capture; /* the capture's id plus one; 0 for none; or CAPTURE_BROKEN */
} Place;
#define CAPTURE_BROKEN UINT64_MAX

typedef struct {
    int64_t serial;    /* never reused, unlike a thread id; 0 until first asked for */
    bool active;       /* it has allocated or switched streams, so it is not the driver's own */
    PyObject *streams; /* CuPy's list of this thread's current streams, if that could be found */
} ThreadState;

typedef struct {
    int64_t thread;
    uint64_t capture;
} OpenCapture;

/* There is one of these in a process, as there is one of each device. */
typedef struct {
    Heap heap;
    History history;
#ifdef Py_GIL_DISABLED
    PyMutex lock;
#endif
    bool dormant;  /* in a forked child: frees must reach neither Python nor the driver */
    bool hooked;   /* a MemoryHook has been entered somewhere */
    bool observed; /* every call goes through the hook callbacks */
    OpenCapture *open_captures;
    size_t open_capture_count;
    int64_t last_thread;
    PyObject *scope_variable;
    PyObject *own_folder; /* where the slow path's source files are */
    PyObject *on_hooked_malloc, *on_hooked_free, *on_parked, *on_surplus;
    PyTypeObject *account_type, *arena_type, *segment_type, *parked_type, *router_type, *scope_type,
        *malloc_type, *life_type, *block_type;
} Core;

extern Core core;
extern _Thread_local ThreadState this_thread;

static inline void core_lock(void)
{
#ifdef Py_GIL_DISABLED
    PyMutex_Lock(&core.lock);
#endif
}

static inline void core_unlock_only(void)
{
#ifdef Py_GIL_DISABLED
    PyMutex_Unlock(&core.lock);
#endif
}

static inline void core_unlock(void)
{
    Stack *dead = core.history.dead;

    if (UNLIKELY(dead))
        core.history.dead = NULL;
    core_unlock_only();
    if (UNLIKELY(dead))
        stacks_destroy(dead);
}

/* For building lists of the heap's contents. Before 3.12, making a tuple could run the collector,
 * and with it any destructor. */
static inline int core_lock_for_listing(void)
{
    int collector_was_on = PY_VERSION_HEX < 0x030C0000 && PyGC_Disable();
    core_lock();
    return collector_was_on;
}

static inline void core_unlock_after_listing(int collector_was_on)
{
    if (collector_was_on)
        PyGC_Enable();
    core_unlock();
}

/* The flags of `core` are read without the lock. */
#define FLAG(name) __atomic_load_n(&core.name, __ATOMIC_RELAXED)
#define SET_FLAG(name, value) __atomic_store_n(&core.name, value, __ATOMIC_RELAXED)

static inline bool python_reachable(void)
{
    return !FLAG(dormant) && !Py_IsFinalizing();
}

static inline int64_t thread_serial(void)
{
    if (UNLIKELY(!this_thread.serial))
        this_thread.serial = __atomic_add_fetch(&core.last_thread, 1, __ATOMIC_RELAXED);
    return this_thread.serial;
}

static inline void log_event(Action action, const Account *account, uint64_t address, uint64_t size,
                             int64_t stream, Stack *stack)
{
    if (UNLIKELY(core.history.capacity)) {
        const AccountObject *owner = ACCOUNT_OBJECT(account);
        history_append(&core.history, (Event){action, owner->device, owner->pool_id, address, size,
                                              stream, .stack = stack});
    }
}

/* Appends a new reference, which may be NULL with an error set, and gives it up. */
static inline bool list_append_new(PyObject *list, PyObject *item)
{
    bool appended = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return appended;
}

/* The end of every handle's destructor. */
static inline void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    type->tp_free(object);
    Py_DECREF(type);
}

/* cupy.c: all that is known of CuPy's insides. */
extern PyMethodDef cupy_functions[];
bool cupy_driver_bound(void);
bool cupy_current_place(Place *);
/* Sets no error, and asks the driver nothing if the legacy stream is current. */
uint64_t cupy_current_capture(int device);
bool cupy_stream_has_id(int64_t stream, uint64_t id);
bool cupy_hooks_active(void);
/* A MemoryPointer to a new Block object that owns `block`, which is NULL for zero bytes. On
 * failure the block is freed. */
PyObject *cupy_wrap(Block *, int device);
Block **cupy_block_slot(PyObject *memory);
void cupy_memory_dealloc(PyObject *memory);

/* block.c: allocated memory. */
extern PyType_Slot block_slots[];
/* A MemoryPointer; or NULL, with no error set if the arena has no fit. */
PyObject *block_allocate(ArenaObject *, SizeClass, uint64_t size, bool thrifty, bool missed);
void block_drop(Block *);
/* Under the lock: frees a block, and says whether the cache is now worth trimming. */
bool block_return(Block *);
/* Keeps the exception in flight, and reports the callback's own as unraisable. */
void call_from_destructor(PyObject *callback, const char *format, ...);

/* parked.c: memory that is dropped but not yet free. */
extern PyType_Spec parked_spec;
void parked_hand_over(Block *);

/* account.c, arena.c, segment.c: handles on the heap. */
extern PyType_Spec account_spec, arena_spec, segment_spec;
int convert_reach(PyObject *, void *reach);
int convert_size(PyObject *, void *size);

/* malloc.c: the fast path. */
extern PyType_Spec router_spec, scope_spec, malloc_spec;

/* graphs.c, inspect.c */
extern PyType_Spec life_spec;
extern PyMethodDef graph_functions[], inspect_functions[];

#endif
