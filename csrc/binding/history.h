/* A bounded ring of allocator events, and the Python stacks that caused them.
 *
 * A stack holds code objects and instruction offsets, never frames, so it keeps no array alive.
 */
#ifndef ALLOCATOR_HISTORY_H
#define ALLOCATOR_HISTORY_H

#include <Python.h>
#include <stdint.h>

enum { MAX_FRAMES = 128, RECENT_STACKS = 4096 };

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
} Action;

typedef struct {
    PyCodeObject *code;
    intptr_t instruction;
} Frame;

/* The caller's frames, borrowed from the running stack. */
typedef struct {
    int depth;
    Frame frames[MAX_FRAMES];
} Backtrace;

typedef struct Stack {
    union {
        size_t references;
        struct Stack *next_dead;
    };
    int depth;
    Frame frames[];
} Stack;

typedef struct {
    Action action : 8;
    int device : 24;
    uint32_t pool_id;
    uint64_t address, size;
    int64_t stream;
    int64_t time_us;
    Stack *stack;
} Event;

typedef struct {
    size_t capacity; /* 0 when history is off */
    size_t written;
    int max_frames;
    Event *events;
    Stack *dead;                  /* dropping a code object may run Python, so it waits here */
    Stack *recent[RECENT_STACKS]; /* by hash, so that a loop shares one copy of each stack */
} History;

/* Without the lock. */
void backtrace_read(Backtrace *, int max_frames);
void stacks_destroy(Stack *dead);

/* The rest run under the lock. */

/* A new reference, or NULL if there are no frames or no memory: history never fails a request. */
Stack *stack_intern(History *, const Backtrace *);
void stack_release(History *, Stack *);

/* Stamps the time, and takes a reference of its own to the stack. */
void history_append(History *, Event);

/* Starts afresh with `events`, which may be NULL, and returns the old ring for the caller to free.
 */
Event *history_restart(History *, Event *events, size_t capacity, int max_frames);

#endif
