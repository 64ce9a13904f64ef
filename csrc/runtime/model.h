/* A model of what CuPy's own pool would do with the same large requests. It has the same best fit,
 * a cache for each stream, and a chunk of its own for each miss. It holds no memory.
 *
 * It gives a pool the floor that it must stay under, and says when a dropped array would be
 * overwritten on CuPy's pool too. All of it runs under the lock.
 */
#ifndef ALLOCATOR_MODEL_H
#define ALLOCATOR_MODEL_H

#include "streams.h"

typedef struct Model Model;

/* Models an allocation, and creates the model if it is NULL. If the host is out of memory, the
 * request is left out. */
void model_take(Model **, Block *);

/* Models the free of a block, which must be `modelled`. */
void model_free(const Block *);

/* The free block that CuPy's pool would split for a request on the arena's stream, or NULL. Its
 * `freed_at` counts only parts that have crossed streams. */
const Block *model_fit(const Arena *, uint64_t size);

/* CuPy's pinned pool rounds a request up to a power of two, and serves it with the buffer of that
 * size that was dropped last. A buffer is known by the epoch of its drop. */
uint64_t model_pinned_size(uint64_t size);
void model_pin(Model **, uint64_t size);
void model_unpin(Model *, uint64_t size, Epoch);

/* Returns what CuPy's pinned pool would hold once it had served a request of `size`. */
uint64_t model_bytes_after_pin(const Model *, uint64_t size);

/* Says whether CuPy's pinned pool would have handed the dropped buffer out again, by the time that
 * it has served a request of `size`. */
bool model_reuses_pinned(const Model *, const Block *dropped, uint64_t size);

/* Returns the bytes that CuPy's pool would hold from the driver. */
uint64_t model_bytes(const Model *);

/* Records that the arena's stream is gone for good. The model keeps its cache, as CuPy's pool
 * would. */
void model_disown(Arena *);

/* Drops the idle chunks, as CuPy's `free_all_blocks` would. */
void model_empty(Model *);
void model_destroy(Model *);

#endif
