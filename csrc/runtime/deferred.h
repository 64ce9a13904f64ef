/* Blocks that the program has dropped, and that something may still use. Each counts what holds it,
 * and is freed when the last lets go. All of it runs under the lock. */
#ifndef ALLOCATOR_DEFERRED_H
#define ALLOCATOR_DEFERRED_H

#include "streams.h"

/* A stream that uses a block besides its own. A block's `streams` is a list of these. */
typedef struct StreamUse {
    Place place;
    void *keeper; /* the client's object that keeps the handle valid, or NULL */
    struct StreamUse *next;
} StreamUse;

/* A dropped block, with a count of what holds it. Whoever creates it has the first hold. */
typedef struct {
    Block *block; /* NULL once it is lost */
    size_t holds;
} Deferred;

/* An item of a stream's `holds` */
typedef struct {
    Deferred *deferred;
    Epoch until;
} Hold;

/* A free for which the slow path must first find out what captures and recorded streams hold. */
typedef struct {
    Deferred *deferred;
    Place place;
    int64_t thread;
    bool abandoned; /* The freeing thread will not finish it, so any other may. */
} DeferredFree;

/* Returns 1 if the use is new, 0 if it changes nothing, and -1 if the host is out of memory. */
int block_record_use(Block *, Place, void *keeper);

/* If the host is out of memory, these three lose the block rather than free it early. Any
 * `Deferred` or `Stream` may be NULL for that reason. */
Deferred *deferred_new(Block *);
void deferred_hold(Deferred *, Stream *, Epoch until);
void deferred_push(Deferred *, Place);

/* Adds a hold that `pinned_end_guesses` may end early. */
void deferred_guess(Deferred *, Stream *, Epoch until);
/* Marks the block as lost. `PoolCore.salvage` finds it again once that is safe. */
void deferred_lose(Deferred *);

/* Drops one hold, and returns as `core_return` does. */
bool deferred_let_go(Deferred *);

/* Drops the holds whose work the stream has finished. */
void deferred_catch_up(Stream *);

/* Pops one of the calling thread's frees, or an abandoned one. False if there is none. */
bool deferred_pop(DeferredFree *);
void deferred_abandon(void);

#endif
