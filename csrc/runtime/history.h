/* A bounded ring of allocator events. All of it runs under the lock. */
#ifndef ALLOCATOR_HISTORY_H
#define ALLOCATOR_HISTORY_H

#include "platform.h"

typedef enum {
    ACTION_ALLOC,
    ACTION_FREE_REQUESTED,
    ACTION_FREE_COMPLETED,
    ACTION_SEGMENT_ALLOC,
    ACTION_SEGMENT_FREE,
    ACTION_SEGMENT_MAP,
    ACTION_SEGMENT_UNMAP,
    ACTION_OOM,
    ACTION_CAPTURE_BEGIN,
    ACTION_CAPTURE_END,
    ACTION_NOTE,
} Action;

/* The head of a call stack. The layer that makes stacks knows the rest, and destroys them. */
typedef struct Stack {
    union {
        size_t references;
        struct Stack *next_dead;
    };
    int64_t thread;
    size_t period; /* `history.period` when the stack was taken */
} Stack;

typedef struct {
    Action action : 8;
    int device : 24;
    uint32_t pool_id;
    uint64_t address, size;
    int64_t stream;
    Stack *stack;     /* for a free, the stack that allocated the block */
    uint64_t capture; /* for a free, the capture that allocated the block, or 0 */
    int64_t time_us;
} Event;

/* What one thread has allocated since a period began, less what any thread has freed of that. */
typedef struct Tally {
    int device;
    uint32_t pool_id; /* 0 for all */
    int64_t thread;
    size_t since;
    uint64_t bytes, peak, allocations;
    struct Tally *next;
} Tally;

typedef struct {
    size_t capacity; /* 0 when history is off */
    /* Positions count the events of the whole process, so they outlast a restart. */
    size_t started, written;
    size_t period; /* the position at which a tracked region of the program last began or ended */
    Event *events;
    Tally *tallies;
    /* A trace learns of frees from here, since some come from threads that cannot call Python. */
    int is_traced;
    Vector freed; /* uint64_t: addresses */
    Stack *dead;  /* unreferenced, and waiting to be destroyed outside the lock */
} History;

extern History history;

/* Both accept NULL. */
Stack *stack_retain(Stack *);
void stack_release(Stack *);

/* Stamps the time, and retains the stack. Does nothing while history is off. */
void history_append(Event);

/* Queues a freed address for the trace, if one is being recorded. */
void history_queue_free(uint64_t address);

/* The position of the oldest event that the ring still has. */
size_t history_oldest(void);

/* Removes the tally from `history.tallies`, if it is there. */
void history_remove_tally(Tally *);

/* Starts an empty ring. False if the host is out of memory. */
bool history_restart(size_t capacity);

#endif
