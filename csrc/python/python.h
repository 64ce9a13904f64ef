/* Python's handles on the runtime. Each file uses only those declared before it here.
 *
 * No Python object is made or dropped under the runtime's lock: figures are copied under it, and
 * objects are built afterwards.
 */
#ifndef ALLOCATOR_PYTHON_H
#define ALLOCATOR_PYTHON_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "../runtime/pool.h"
#include "../runtime/reuse.h"
#include "../runtime/tracking.h"
#include "../runtime/uses.h"

#define UNUSED(name) name __attribute__((unused))
#define FINAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)
#define CORE_OBJECT(pointer) OWNER_OF(CoreObject, core.account, pointer)
#define SEGMENT_OBJECT(pointer) OWNER_OF(SegmentObject, segment, pointer)

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

typedef struct {
    PyObject_HEAD
    PyObject *parent;
    PoolCore core;
} CoreObject;

typedef struct {
    PyObject_HEAD
    CoreObject *owner;
    Arena *arena;
} ArenaObject;

/* While it is in the heap, the heap holds a reference to it, and it holds one to its core. So no
 * destructor can free device memory: only `remove` lets go of `memory`. */
typedef struct {
    PyObject_HEAD
    PyObject *memory;
    int64_t stream;
    bool expandable;
    Segment segment;
} SegmentObject;

/* While it is in the heap, the heap holds a reference to it. */
typedef struct {
    PyObject_HEAD
    SegmentObject *segment;
    PyObject *memory;
    Extent page;
} PageObject;

typedef struct {
    PyObject_HEAD
    Block *block;       /* an allocated block, until it is handed on */
    Deferred *deferred; /* or else a dropped block, until it is released */
    bool is_lent;       /* the program may have queued work on it that nothing orders */
} BlockObject;

typedef struct {
    PyObject_HEAD
    PyObject *serve; /* the slow path */
    Routes routes;
} RoutesObject;

/* values.c: arguments and results. The converters are for "O&". */

typedef struct {
    PyTypeObject *core, *arena, *segment, *page, *block, *routes, *scope, *lock, *guard, *malloc,
        *stream_method, *watcher, *uses, *pinned;
} Types;
extern Types types;

int convert_size(PyObject *, void *size);
int convert_place(PyObject *, void *place);
int convert_filter(PyObject *, void *filter);
PyObject *place_to_tuple(Place);
PyObject *status_to_bool(HeapStatus);

/* Rows of numbers, gathered under the lock. It starts zeroed. */
typedef struct {
    Vector numbers;
    bool failed;
} Rows;
void rows_add(Rows *, const int64_t *row, size_t width);
#define ADD_ROW(rows, ...) \
    rows_add(rows, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
/* Returns a list of tuples, and consumes the rows. */
PyObject *rows_to_list(Rows *, size_t width);

/* Appends a new reference, which may be NULL with an error set, and gives it up. */
bool list_append_new(PyObject *list, PyObject *item);

/* Frees the object and releases its type, as the last step of a destructor. */
static inline void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    type->tp_free(object);
    Py_DECREF(type);
}

/* stacks.c: Python call stacks. */

enum { MAX_FRAMES = 128 };
extern bool records_stacks; /* false while history is off */
extern PyMethodDef stack_functions[];
/* Returns a new reference, or NULL with no error set, since history never fails a request. */
Stack *stack_of_caller(void);
/* Works like `stack_of_caller`, but attaches a note for the event. */
Stack *stack_with_note(PyObject *);
/* Returns the stack's frames, label, note, thread and period. */
PyObject *stack_to_tuple(const Stack *);
/* Destroys the stacks that nothing refers to. */
void stacks_collect(void);
/* `stack_release` for a caller without the lock. */
void stack_drop(Stack *);

/* events.c: getting the slow path to run after a free. */

/* Set in a forked child, where frees must reach neither Python nor the driver. */
extern bool dormant;
/* A call is pending on the main thread, which may be busy for long. */
extern bool events_scheduled;
extern _Thread_local bool thread_calls_cuda;
extern PyMethodDef event_functions[];

static inline bool destructor_may_call_cuda(void)
{
    return thread_calls_cuda && !driver_is_interrupted();
}

static inline bool python_reachable(void)
{
    return !LOAD(dormant) && !Py_IsFinalizing();
}

/* Runs the slow path's handler now if this thread may call CUDA, and otherwise later. */
void events_process(int device);
/* Schedules the handler on the main thread. It needs no GIL. */
void events_process_later(void);
/* Calls the callback, keeping any exception in flight. The callback's own is reported as
 * unraisable. */
void call_from_destructor(PyObject *callback, const char *format, ...);

/* `pool_free`, and all that follows it, for a caller with the GIL. */
static inline void python_free(Block *block, const Place *place)
{
    if (UNLIKELY(pool_free(block, place)))
        events_process(place->device);
    if (UNLIKELY(LOAD(history.dead)))
        stacks_collect();
}

/* guards.c: the blocks of debug mode. */

#define RED_ZONE HEAP_UNIT /* A whole unit keeps the array aligned. */
extern PyMethodDef guard_functions[];
/* Returns the guard of an allocated block, or NULL. It needs the lock. */
PyObject *guard_of(const Block *);
/* The address and size of what the program gets of an allocated block. */
Range array_in(const Block *);
/* Calls a method of the block's guard, if it has one. Safe in a destructor. */
void guard_tell(const Block *, const char *method);

/* driver.c, streams.c, captures.c, block.c, arena.c, core.c, search.c, segment.c, page.c, routes.c,
 * inspect.c, uses.c, calls.c */

extern PyMethodDef driver_functions[], capture_functions[], block_functions[], search_functions[],
    stream_functions[], inspect_functions[], sharing_functions[], call_functions[];
extern PyType_Spec lock_spec, guard_spec, block_spec, core_spec, arena_spec, segment_spec,
    page_spec, routes_spec, uses_spec;
/* False, with an error set, if CUDA has not been started. */
bool require_driver(void);
/* False, with an error set, unless the driver's status is 0. */
bool check_driver(int status);
/* Tells the runtime how to wait for other threads, and how to hear of a thread's end. */
void streams_bind(void);
/* Returns a handle that takes over a reference to the arena. A NULL arena raises MemoryError. */
PyObject *arena_wrap(CoreObject *, Arena *);
/* `block_record_use` for a caller with the GIL and the lock, which it lets go of. */
PyObject *record_use_and_unlock(Block *, Place, PyObject *keeper);
/* Takes a Block object's block from it. NULL, with an error set, if it has none to give. */
Block *block_claim(PyObject *);

/* contexts.c: `with pool:` */

extern PyType_Spec scope_spec;
extern PyObject *scope_variable;
extern PyMethodDef context_functions[];
/* Returns the pool that serves the caller in place of this one, as a borrowed reference. */
RoutesObject *pool_in_context(RoutesObject *);
/* Works like `pool_in_context`, but needs no GIL. Returns NULL if the thread has switched tasks
 * since its last `scope_note`. */
RoutesObject *pool_as_noted(RoutesObject *);
void scope_note(void);

#endif
