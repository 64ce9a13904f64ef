/* The few driver calls that are made from C. None may be made under the lock. */
#ifndef ALLOCATOR_DRIVER_H
#define ALLOCATOR_DRIVER_H

#include "platform.h"

enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2, MAX_DEVICES = 256 };
/* No real stream has these keys. NO_STREAM stands for memory that no stream orders, or for a stream
 * that the client cannot name. ANY_STREAM stands for work that only a synchronise of the device is
 * sure to cover. */
enum { NO_STREAM = 1, ANY_STREAM = 2 };
enum { HOST = -1 }; /* stands for the device of pinned memory */
#define CAPTURE_BROKEN UINT64_MAX

/* Where a thread's work goes. The fast path passes it by pointer: copying one that has just been
 * filled in stalls the processor. */
typedef struct {
    int device;
    int64_t stream;   /* its key: a handle, 0 for the legacy stream, -thread for a per-thread one */
    uint64_t capture; /* the capture's id plus one; 0 for none; or CAPTURE_BROKEN */
} Place;

typedef int ParameterInfo(void *kernel, size_t index, size_t *offset, size_t *size);

/* In the order of `_ENTRY_POINTS` in allocator/_cuda/driver.py. */
typedef struct {
    int (*capture_info)(intptr_t stream, int *status, uint64_t *id, void **graph, void *, void *);
    int (*stream_id)(intptr_t stream, uint64_t *id);
    int (*is_capturing)(intptr_t stream, int *status);
    int (*current_device)(int *device);
    int (*retain_primary_context)(void **context, int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*exchange_capture_mode)(int *mode);
    int (*context_state)(int device, unsigned *flags, int *active);
    int (*create_event)(void **event, unsigned flags);
    int (*record_event)(void *event, intptr_t stream);
    int (*query_event)(void *event);
    int (*query_stream)(intptr_t stream);
    int (*stream_flags)(intptr_t stream, unsigned *flags);
    int (*graph_nodes)(void *graph, void **nodes, size_t *count);
    int (*node_type)(void *node, int *type);
    int (*kernel_node)(void *node, void *parameters);
    int (*copy_node)(void *node, void *parameters);
    int (*fill_node)(void *node, void *parameters);
    int (*child_graph)(void *node, void **graph);
    int (*create_stream)(intptr_t *stream, unsigned flags);
    int (*destroy_stream)(intptr_t stream);
    int (*begin_capture)(intptr_t stream, int mode);
    int (*end_capture)(intptr_t stream, void **graph);
    int (*destroy_graph)(void *graph);
    int (*create_user_object)(void **object, void *payload, void (*destroy)(void *), unsigned count,
                              unsigned flags);
    int (*retain_user_object)(void *graph, void *object, unsigned count, unsigned flags);
    ParameterInfo *function_parameter, *kernel_parameter; /* NULL before CUDA 12.4 */
    /* Only the simulated driver has this. It is written in Python, so a destructor may interrupt
     * one of its calls. */
    bool (*is_in_call)(void);
} Driver;

extern Driver driver;

static inline bool driver_is_interrupted(void)
{
    return driver.is_in_call && driver.is_in_call();
}

static inline bool place_equals(const Place *a, const Place *b)
{
    return a->stream == b->stream && a->capture == b->capture && a->device == b->device;
}

static inline int64_t key_of(intptr_t handle)
{
    return handle == STREAM_PER_THREAD ? -thread_serial() : handle > STREAM_LEGACY ? handle : 0;
}

static inline intptr_t handle_of(int64_t key)
{
    return key < 0 ? STREAM_PER_THREAD : key ? key : STREAM_LEGACY;
}

/* Finds the stream's capture, as `Place` stores it. Returns the driver's status. `graph` may be
 * NULL. */
static inline int driver_capture(intptr_t stream, uint64_t *capture, void **graph)
{
    enum { NONE, ACTIVE };
    int state = NONE;
    uint64_t id = 0;
    int status = driver.capture_info(stream, &state, &id, graph, NULL, NULL);

    *capture = status || state == NONE ? 0 : state == ACTIVE ? id + 1 : CAPTURE_BROKEN;
    return status;
}

/* Fills in the place, and returns the driver's status. An error means that the thread has no
 * context yet or the device is dead, and leaves the place with no capture. */
static inline int place_find(Place *place, int device, intptr_t stream)
{
    *place = (Place){device, key_of(stream), 0};
    return place->stream ? driver_capture(stream, &place->capture, NULL) : 0;
}

/* Says whether using the stream would break a capture. Key 0 is the current device's legacy
 * stream. */
bool driver_is_capturing(int64_t key);

bool driver_has_context(int device);

/* Gives a thread that has no context the device's primary one, as most runtime calls would. */
void driver_bind_context(int device);

/* What `driver_enter` changed, for `driver_leave` to undo. It starts zeroed. */
typedef struct {
    bool pushed, relaxed;
    int mode;
} DriverState;

/* Relaxes the thread's capture mode, so that its calls break no capture, and makes `device` current
 * unless it is negative. Both return the driver's status. Leave even if entering failed. */
int driver_enter(int device, DriverState *);
int driver_leave(DriverState *);

#endif
