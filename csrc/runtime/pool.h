/* Allocating and freeing, as every client sees it. It needs neither Python nor the GIL. */
#ifndef ALLOCATOR_POOL_H
#define ALLOCATOR_POOL_H

#include "routes.h"

/* How many candidates a request looks at in each place, so that its cost stays the same however
 * large the pool. One that would otherwise fail looks at all of them. */
enum { USUAL_EFFORT = 32 };

/* 1 to HEAP_SIZE_MAX bytes from the stream's cache, or borrowed from another's. NULL for a miss.
 * With `is_current`, the thread's work goes to that place until it says otherwise. Takes over
 * `stack`, if any. */
Block *pool_alloc(Routes *, uint64_t size, const Place *, bool is_current, Stack *);

/* Frees the block, or defers that. True if the slow path now has work: see to it, or call
 * `deferred_abandon`. */
bool pool_free(Block *, const Place *);

#endif
