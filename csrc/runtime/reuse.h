/* Who may reuse a block. Each of the three tiers is right without the ones after it.
 *
 * 1. A freed block serves its own stream at once, and then that stream's heir.
 * 2. A block has crossed streams if the thread that made it, or the one that freed it, used another
 *    stream during its life. It is kept apart, in its arena's `crossed`, until those streams have
 *    passed its free. Until then its own stream reuses it only where CuPy's pool would.
 * 3. Any other use waits until the block has passed: its own stream, and each stream that any
 *    thread used during its life, has finished what it had queued by the free.
 *
 * All of it runs under the lock, and calls no driver.
 */
#ifndef ALLOCATOR_REUSE_H
#define ALLOCATOR_REUSE_H

#include "deferred.h"

/* Which cache a filter admits. */
typedef enum {
    REACH_NONE,
    REACH_OWN,       /* the stream's own cache, less the blocks that are still crossed */
    REACH_PASSED,    /* that, and any other cache that has passed */
    REACH_FENCEABLE, /* what would have passed if every stream that fences cover were idle */
    REACH_STREAM,    /* all of the stream's cache, passed or not, and nothing else */
    REACH_ALL,
} Reach;

typedef struct {
    /* This comes first, so that `filter_admits` can cast it to the whole filter. */
    BlockFilter blocks;
    Reach reach;
    /* The request is ordered after all work on this stream. It may be NULL. */
    const Stream *stream;
    Epoch freed_by;       /* Leaves out blocks that were freed after this epoch. */
    Epoch crossed_by;     /* Admits the stream's crossed blocks that were freed by this epoch. */
    bool lends;           /* Admits the caches of other streams that have not ended. */
    bool exported;        /* Treats exported blocks like any other. */
    uint64_t most_pinned; /* Unless it is 0, no segment larger than this is newly borrowed. */
} Filter;

bool filter_admits(const BlockFilter *, const Block *);

/* Says whether `own` and the streams used between the two epochs have finished the work that they
 * had by `freed_at`. The work of `followed` does not count. Either stream may be NULL. */
bool has_passed(int device, const Stream *own, const Stream *followed, Epoch born, Epoch freed_at);

/* Allocates as `heap_take` does, from the best fit in the arena and its `crossed`. */
Block *reuse_own(Arena *, uint64_t requested);

/* Gives the arena back its crossed blocks that have passed, so that they merge. */
void reuse_uncross(Arena *, SizeClass, size_t effort);

/* Takes over a whole segment that the filter admits, and serves the request from it. */
Block *reuse_segment(Arena *, Want, Filter);

/* Allocates the best fit that the filter admits, in any arena of the account. If the last argument
 * is NULL, it only says whether there is a fit. */
HeapStatus reuse_any(Arena *, Want, Filter, Block **);

/* Applies tier 2 to an allocated block that the thread, which may be NULL, is freeing at the place.
 * Returns false if the block had to be lost because the host is out of memory. */
bool reuse_sort(Block *, Thread *, const Place *);

/* Defers the free of a block that belongs to no stream, until it has passed. */
Deferred *reuse_defer(Block *, const Thread *);

#endif
