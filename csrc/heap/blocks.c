/* The hot path: taking a block and giving it back. */
#include "internal.h"

/* A large size is hashed with the one before it. Sizes alone would mistake a backward pass, or
 * any later phase that works on the same arrays, for a repeat. */
static inline uint64_t hash_of(const Account *account, uint64_t size)
{
    const uint64_t multiplier = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t earlier = account->last_large * multiplier;

    return (size + (earlier >> 24)) * multiplier >> (64 - HEAP_SEEN_BITS);
}

bool heap_is_new_size(const Account *account, uint64_t size)
{
    uint64_t hash = hash_of(account, size);
    return size > HEAP_SMALL_MAX && !(account->seen_sizes[hash / 64] >> hash % 64 & 1);
}

bool heap_is_new_peak(const Account *account, uint64_t size)
{
    return account->totals.bytes[USE_ALLOCATED] + size >
           account->peak_demand + account->peak_demand / 1024;
}

void heap_note_change(Heap *heap, Account *account)
{
    account->changed_at = heap->now++;
    account->changed_after = account->totals.served + 1;
}

/* Hits count too, so a program that repeats itself shows no change after its first pass. */
static inline void note_change(Heap *heap, Account *account, uint64_t size)
{
    if (UNLIKELY(heap_is_new_peak(account, size))) {
        account->peak_demand = account->totals.bytes[USE_ALLOCATED] + size;
        heap_note_change(heap, account);
    }
    if (size <= HEAP_SMALL_MAX)
        return;
    if (UNLIKELY(heap_is_new_size(account, size))) {
        uint64_t hash = hash_of(account, size);
        account->seen_sizes[hash / 64] |= UINT64_C(1) << hash % 64;
        heap_note_change(heap, account);
    }
    account->last_large = size;
}

static inline bool wastes_segment(const Arena *arena, const Block *block, uint64_t size)
{
    return UNLIKELY(is_too_large(block->segment, size)) && arena->kind == ARENA_STREAM;
}

Block *heap_best_fit(const Arena *arena, SizeClass size_class, uint64_t requested)
{
    if (UNLIKELY(arena->successor))
        return NULL;
    return freelist_best_fit(&arena->lists[size_class], heap_round(requested));
}

/* Serves a request from the start of a block that has just left its free list. Needs one node. */
static inline __attribute__((always_inline)) Block *
serve(Heap *heap, Arena *arena, Block *block, FreeList *list, uint64_t requested, bool in_use)
{
    uint64_t size = heap_round(requested);

    note_change(heap, arena->account, size);
    if (block->size > size)
        freelist_insert(list, block_split(heap, block, size));

    if (!in_use)
        block->born = heap->now;
    block->born = MIN(block->born, heap->now);
    block->exported &= in_use;
    block->modelled = false;
    block->arena = arena;
    block->state = BLOCK_ALLOCATED;
    block->requested = requested;
    block->stack = block->streams = NULL;
    arena->references++;

    recount(block, arena->idle_use, USE_ALLOCATED);
    for (Account *account = arena->account; account; account = account->parent) {
        Totals *totals = &account->totals;
        uint64_t allocated = totals->bytes[USE_ALLOCATED];
        totals->requested += requested;
        totals->live_blocks++;
        totals->served++;
        /* The window never starts before the peak was last reset, so one test guards both. */
        if (UNLIKELY(allocated > totals->window_peak)) {
            totals->window_peak = allocated;
            if (allocated > totals->peak_allocated)
                totals->peak_allocated = allocated;
        }
    }
    return block;
}

Block *heap_take(Heap *heap, Arena *arena, SizeClass size_class, uint64_t requested,
                 bool limit_waste)
{
    Block *block = heap_best_fit(arena, size_class, requested);

    if (UNLIKELY(!block) && size_class == CLASS_SMALL && arena->account->reserve)
        block = heap_best_fit(arena, size_class = CLASS_LARGE, requested);
    if (UNLIKELY(!block) || (limit_waste && wastes_segment(arena, block, heap_round(requested))) ||
        !nodes_reserve(heap, 1))
        return NULL;
    freelist_remove(&arena->lists[size_class], block);
    return serve(heap, arena, block, &arena->lists[size_class], requested, false);
}

Block *heap_take_from(Heap *heap, Arena *arena, Block *block, uint64_t requested)
{
    if (!nodes_reserve(heap, 1))
        return NULL;
    freelist_remove(list_of(block), block);
    return serve(heap, arena, block, list_of(block), requested, true);
}

HeapStatus heap_take_at(Heap *heap, Arena *arena, Segment *segment, uint64_t offset,
                        uint64_t requested, const BlockFilter *filter, Block **taken)
{
    if (!nodes_reserve(heap, 2))
        return HEAP_NO_HOST_MEMORY;
    if (arena->successor || segment->account != arena->account || offset % HEAP_UNIT ||
        filter->unmapped || !range_within(segment, offset, heap_round(requested), filter))
        return HEAP_REFUSED;
    Block *block = range_unlist(heap, segment, offset, heap_round(requested), arena);
    *taken = serve(heap, arena, block, NULL, requested, filter->in_use);
    return HEAP_OK;
}

/* Stamps and uncounts a block when the program drops it, however long it then stays deferred. */
static inline void end_use(Heap *heap, Block *block)
{
    block->freed_at = heap->now;
    for (Account *account = block->segment->account; account; account = account->parent) {
        account->totals.requested -= block->requested;
        account->totals.live_blocks--;
    }
}

Block *heap_free(Heap *heap, Block *block)
{
    Arena *origin = block->arena, *arena = arena_heir(origin);

    block_prefetch(block->prev);
    block_prefetch(block->next);
    if (LIKELY(block->state == BLOCK_ALLOCATED)) {
        end_use(heap, block);
        recount(block, USE_ALLOCATED, arena->idle_use);
    } else {
        arena->account->lost_blocks -= block->state == BLOCK_LOST;
        recount(block, block_use(block), arena->idle_use);
    }
    block = block_enlist(heap, block, arena);
    if (LIKELY(origin->references > 1))
        origin->references--;
    else
        arena_release(heap, origin);
    return block;
}

void heap_defer(Heap *heap, Block *block, BlockState state)
{
    Use before = block_use(block);

    if (block->state == BLOCK_ALLOCATED)
        end_use(heap, block);
    block->segment->account->lost_blocks += (state == BLOCK_LOST) - (block->state == BLOCK_LOST);
    block->state = state;
    recount(block, before, block_use(block));
}

void heap_redirect(Heap *heap, Block *block, Arena *arena)
{
    arena->references++;
    arena_release(heap, block->arena);
    block->arena = arena;
}

void heap_move(Heap *heap, Block *block, Arena *arena)
{
    freelist_remove(list_of(block), block);
    recount(block, block_use(block), arena->idle_use);
    block->exported = false;
    block_enlist(heap, block, arena);
}
