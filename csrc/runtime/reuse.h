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

typedef enum {
    REACH_NONE,
    REACH_OWN, /* what has passed, of the stream's own cache */
    REACH_PASSED,
    REACH_FENCEABLE, /* what would have passed if every stream that fences cover were idle */
    REACH_STREAM,    /* all that is the stream's, and nothing else */
    REACH_ALL,
} Reach;

typedef struct {
    /* First, so that its `admits` can find the rest. `in_use` takes in the stream's crossed blocks.
     */
    BlockFilter blocks;
    Reach reach;
    const Stream *stream; /* The request follows all its work. It may be NULL. */
    Epoch freed_by;       /* Leaves out what was freed later. */
    Epoch crossed_by;     /* Takes in the stream's crossed blocks that were freed by then. */
    bool lends;           /* Takes in the caches of other streams that have not ended. */
    bool exported;        /* Takes in exported blocks as if they were not. */
    uint64_t most_pinned; /* Leaves out other streams' segments that are larger, unless it is 0. */
} Filter;

bool filter_admits(const BlockFilter *, const Block *);

/* Says whether the streams used between the two epochs, and `own`, have finished that work. The
 * work of `followed` does not count. Both may be NULL. */
bool has_passed(int device, const Stream *own, const Stream *followed, Epoch born, Epoch freed_at);

/* The best fit in the arena and its `crossed`, as for `heap_take`. */
Block *reuse_own(Arena *, uint64_t requested);

/* Gives the arena back its crossed blocks that have passed, so that they merge. */
void reuse_uncross(Arena *, SizeClass, size_t effort);

/* Takes over a whole segment that the filter admits, and serves the request from it. */
Block *reuse_segment(Arena *, Want, Filter);

/* The best fit that the filter admits, in any arena of the account. */
HeapStatus reuse_any(Arena *, Want, Filter, Block **);

/* Applies tier 2 to an allocated block that `thread` is freeing at `place`. False if the block had
 * to be lost, for want of host memory. The thread may be NULL. */
bool reuse_sort(Block *, Thread *, const Place *);

/* Takes a block that no stream orders out of use, until the streams of its life have passed. */
Deferred *reuse_defer(Block *, const Thread *);

/* For a pinned buffer most of those waits are guesses, and one stream behind a long job would keep
 * every buffer. So they last only while the pool holds hardly more than CuPy's pinned pool would.
 * The wait for a copy that was seen is no guess, and always lasts until the copy is done. */

/* The thread has been served a pinned buffer. */
void reuse_note_pinned(Block *, Thread *);

/* The stream has been given a copy to or from the buffer. False if the host is out of memory. */
bool reuse_note_copy(const Block *, Stream *);

/* If a new segment for the request would take the pool past that bound, ends the guesses about each
 * buffer that CuPy's pool would have reused by now. Says whether there were any. */
bool reuse_end_guesses(const Account *, uint64_t size);

#endif
