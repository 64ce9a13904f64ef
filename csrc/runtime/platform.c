#include "platform.h"

#include <stdlib.h>
#include <string.h>

bool runtime_uses_mutex;
int (*runtime_yield)(void);
pthread_mutex_t runtime_mutex = PTHREAD_MUTEX_INITIALIZER;

static void *(*source)(size_t, size_t) = calloc;
static void (*sink)(void *) = free;

typedef struct {
    _Alignas(max_align_t) void (*sink)(void *);
} Header;

void runtime_use_mutex(void)
{
    if (runtime_uses_mutex)
        return;
    pthread_atfork(runtime_lock, runtime_unlock, runtime_unlock);
    runtime_uses_mutex = true;
}

void host_use_allocator(void *(*allocate)(size_t, size_t), void (*deallocate)(void *))
{
    source = allocate;
    sink = deallocate;
}

void *host_allocate(size_t count, size_t size)
{
    Header *header = count < SIZE_MAX / 2 / size ? source(1, sizeof *header + count * size) : NULL;

    if (!header)
        return NULL;
    header->sink = sink;
    return header + 1;
}

void host_free(void *memory)
{
    Header *header = memory;

    if (header)
        header[-1].sink(header - 1);
}

void *vector_push(Vector *vector, size_t item_size)
{
    if (vector->count == vector->capacity) {
        void *items = host_allocate(2 * vector->count + 8, item_size);
        if (!items)
            return NULL;
        if (vector->count)
            memcpy(items, vector->items, vector->count * item_size);
        host_free(vector->items);
        *vector = (Vector){items, vector->count, 2 * vector->count + 8};
    }
    return (char *)vector->items + vector->count++ * item_size;
}

void vector_clear(Vector *vector)
{
    host_free(vector->items);
    *vector = (Vector){0};
}

void queue_pop(Queue *queue, size_t item_size)
{
    char *items = queue->all.items;

    if (2 * ++queue->first >= queue->all.count) {
        memmove(items, items + queue->first * item_size, queue_length(queue) * item_size);
        queue->all.count = queue_length(queue);
        queue->first = 0;
    }
}

int64_t thread_serial(void)
{
    static int64_t last;
    static _Thread_local int64_t serial;

    if (UNLIKELY(!serial))
        serial = __atomic_add_fetch(&last, 1, __ATOMIC_RELAXED);
    return serial;
}
