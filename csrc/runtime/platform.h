/* What the runtime needs from the platform: one lock, memory, and a name for each thread. */
#ifndef ALLOCATOR_PLATFORM_H
#define ALLOCATOR_PLATFORM_H

#include "../heap/heap.h"

#include <pthread.h>
#include <sys/param.h> /* MIN and MAX */

/* These are for a value that is written under the lock and read without it. */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

/* The lock guards the whole runtime. Nothing under it calls Python or the driver, so nothing can
 * let go of the GIL there, and the GIL serves as the lock until `runtime_use_mutex` is called. */
extern bool runtime_uses_mutex;
extern pthread_mutex_t runtime_mutex;
void runtime_use_mutex(void);

static inline void runtime_lock(void)
{
    if (UNLIKELY(runtime_uses_mutex))
        pthread_mutex_lock(&runtime_mutex);
}

static inline void runtime_unlock(void)
{
    if (UNLIKELY(runtime_uses_mutex))
        pthread_mutex_unlock(&runtime_mutex);
}

/* Makes a call with the lock released, and gives its status. Anything may change meanwhile. */
#define UNLOCKED(call) \
    ({ \
        runtime_unlock(); \
        int status_ = (call); \
        runtime_lock(); \
        status_; \
    })

/* Lets other threads run, without the lock or the GIL. False if they cannot, as at exit. */
extern int (*runtime_yield)(void);

/* Returns zeroed memory. Each allocation remembers its `free`, so the source may change at any
 * time. */
void *host_allocate(size_t count, size_t size);
void host_free(void *);
void host_use_allocator(void *(*allocate)(size_t, size_t), void (*deallocate)(void *));

/* A growing array that starts zeroed. */
typedef struct {
    void *items;
    size_t count, capacity;
} Vector;

/* Appends an item for the caller to fill in. Returns NULL if the host is out of memory. */
void *vector_push(Vector *, size_t item_size);
void vector_clear(Vector *);

/* A vector that is emptied from the front. */
typedef struct {
    Vector all;
    size_t first;
} Queue;

#define QUEUE_AT(type, queue, index) ((type *)(queue).all.items + (queue).first + (index))

static inline size_t queue_length(const Queue *queue)
{
    return queue->all.count - queue->first;
}

void queue_pop(Queue *, size_t item_size);

/* Returns the calling thread's number, which is above 0 and, unlike a thread id, never reused. */
int64_t thread_serial(void);

#endif
