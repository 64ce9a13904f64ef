/* Allocating and freeing, as every client sees it. It needs neither Python nor the GIL. */
#ifndef ALLOCATOR_POOL_H
#define ALLOCATOR_POOL_H

#include "routes.h"

/* How many candidates a request looks at in each place, so that its cost stays the same however
 * large the pool. One that would otherwise fail looks at all of them. */
enum { USUAL_EFFORT = 32 };

/* Allocates 1 to HEAP_SIZE_MAX bytes from the stream's cache, or borrows them from another's.
 * Returns NULL for a miss. With `is_current`, the place is recorded as the thread's current stream.
 * It takes over the reference to the stack, if any. */
Block *pool_alloc(Routes *, uint64_t size, const Place *, bool is_current, Stack *);

/* Frees the block, or defers the free. Returns true if the slow path now has work, in which case
 * the caller must run it or call `deferred_abandon`. */
bool pool_free(Block *, const Place *);

#endif
