/* The steps that every heap operation is made of. Each keeps the tiling of a segment whole. */
#ifndef ALLOCATOR_HEAP_INTERNAL_H
#define ALLOCATOR_HEAP_INTERNAL_H

#include "freelist.h"

#include <sys/param.h> /* MIN and MAX */

bool heap_add_slab(Heap *);
void addresses_add(Heap *, Segment *);
void addresses_remove(Heap *, Segment *);
uint64_t pages_recount(const Block *, bool cached);

bool arena_may_offer(const Arena *, const BlockFilter *);
bool block_within(const Block *, const BlockFilter *);
bool range_within(const Segment *, uint64_t offset, uint64_t size, const BlockFilter *);

/* Makes a free range one unlisted block, counted as the arena's. Needs two nodes. */
Block *range_unlist(Heap *, Segment *, uint64_t offset, uint64_t size, const Arena *);

/* Makes sure that the next few calls of `node_new` cannot fail. */
static inline bool nodes_reserve(Heap *heap, size_t count)
{
    return LIKELY(heap->spare_count >= count) || heap_add_slab(heap);
}

static inline Block *node_new(Heap *heap)
{
    Block *node = heap->spare_blocks;
    heap->spare_blocks = node->next;
    heap->spare_count--;
    return node;
}

static inline void node_delete(Heap *heap, Block *node)
{
    node->segment = NULL; /* This invalidates any hint that points to the node. */
    node->next = heap->spare_blocks;
    heap->spare_blocks = node;
    heap->spare_count++;
}

static inline FreeList *list_of(const Block *block)
{
    return &block->arena->lists[block->segment->size_class];
}

static inline Use block_use(const Block *block)
{
    if (block->state == BLOCK_FREE)
        return block->arena->idle_use;
    if (block->state == BLOCK_ALLOCATED)
        return USE_ALLOCATED;
    return block->state == BLOCK_HELD ? USE_GRAPH : USE_PENDING;
}

static inline bool extent_in_reserve(const Extent *extent)
{
    return extent->idle_at == HEAP_NEVER;
}

static inline bool segment_is_idle(const Segment *segment)
{
    return segment->whole.cached == segment->size;
}

enum { CROWDING_RATIO = 3, CHANGE_LASTS = 256 /* requests */ };

/* Says whether a request that limits waste should leave the segment alone; see `Waste`. */
static inline bool is_too_large(const Segment *segment, uint64_t size)
{
    const Waste *waste = &segment->account->waste;
    uint64_t left = segment->size - size;

    if (left <= waste->least || segment->pages || extent_in_reserve(&segment->whole))
        return false;
    const Account *account = segment->account;
    uint64_t times = left / size;
    bool crowds = left > waste->most && (segment_is_idle(segment) || times >= CROWDING_RATIO);
    bool still_changing = account->totals.served < account->changed_after + CHANGE_LASTS;
    if (crowds && still_changing && size <= waste->room)
        return true;
    return (crowds || times >= waste->ratio) &&
           (heap_is_new_size(account, size) || heap_is_new_peak(account, size));
}

/* Adds bytes to the extent's cache, or subtracts them. Returns the change in idle bytes. */
static inline uint64_t extent_recount(Extent *extent, uint64_t size, bool cached)
{
    if (!cached) {
        bool was_idle = extent->cached == extent->idle_at;
        extent->cached -= size;
        return was_idle ? -extent->size : 0;
    }
    if ((extent->cached += size) < extent->idle_at)
        return 0;
    if (UNLIKELY(!extent->idle.next))
        ring_append(&extent->segment->account->idle_extents, &extent->idle);
    return extent->size;
}

static inline void recount(const Block *block, Use from, Use to)
{
    Segment *segment = block->segment;
    uint64_t size = block->size, idle = 0;

    if (LIKELY((from == USE_CACHED) != (to == USE_CACHED)))
        idle = segment->pages ? pages_recount(block, to == USE_CACHED)
                              : extent_recount(&segment->whole, size, to == USE_CACHED);
    for (Account *account = segment->account; account; account = account->parent) {
        Totals *totals = &account->totals;
        totals->bytes[from] -= size;
        totals->bytes[to] += size;
        totals->idle += idle;
        if (from == USE_UNMAPPED && heap_reserved(totals) > totals->peak_reserved)
            totals->peak_reserved = heap_reserved(totals);
    }
}

/* Cuts an unlisted free block at `size` and returns the rest, also unlisted. Needs one node. */
static inline Block *block_split(Heap *heap, Block *block, uint64_t size)
{
    Block *rest = node_new(heap);
    *rest = *block;
    rest->size -= size;
    rest->offset += size;
    rest->prev = block;
    if (rest->next)
        rest->next->prev = rest;
    block->next = rest;
    block->size = size;
    return rest;
}

static inline void block_absorb_next(Heap *heap, Block *block)
{
    Block *next = block->next;
    block->size += next->size;
    block->freed_at = MAX(next->freed_at, block->freed_at);
    block->born = MIN(next->born, block->born);
    block->exported |= next->exported;
    block->next = next->next;
    if (block->next)
        block->next->prev = block;
    node_delete(heap, next);
}

/* Crossed blocks merge only up to the size of the request that their segment was made for. */
static inline bool block_merges(const Block *block, const Block *neighbour)
{
    const Arena *arena = block->arena;
    const Segment *segment = block->segment;

    if (!neighbour || neighbour->state != BLOCK_FREE || neighbour->arena != arena)
        return false;
    return LIKELY(arena->crossed != arena) ||
           (segment->size_class == CLASS_LARGE && !segment->pages &&
            block->size + neighbour->size <= segment->size - segment->padding);
}

/* Lists an unlisted block as free in a live arena, merged with its neighbours there. */
static inline Block *block_enlist(Heap *heap, Block *block, Arena *arena)
{
    FreeList *list = &arena->lists[block->segment->size_class];

    block->state = BLOCK_FREE;
    block->arena = arena;
    if (block_merges(block, block->next)) {
        freelist_remove(list, block->next);
        block_absorb_next(heap, block);
    }
    if (block_merges(block, block->prev)) {
        block = block->prev;
        freelist_remove(list, block);
        block_absorb_next(heap, block);
    }
    freelist_insert(list, block);
    if (UNLIKELY(!list->stocked.next))
        ring_append(&arena->account->stocked[block->segment->size_class], &list->stocked);
    return block;
}

#endif
