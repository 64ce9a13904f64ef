/* Free memory seen across arenas: what could be lent, mapped or given back. */
#include "internal.h"

bool arena_may_offer(const Arena *arena, const BlockFilter *filter)
{
    if (arena == filter->own || arena == filter->also)
        return true;
    if (arena->idle_use == USE_CACHED)
        return filter->admits;
    return arena->kind == ARENA_UNMAPPED && filter->unmapped;
}

bool block_within(const Block *block, const BlockFilter *filter)
{
    if (!block || block->state != BLOCK_FREE || !arena_may_offer(block->arena, filter))
        return false;
    if (block->arena->idle_use != USE_CACHED)
        return true;
    return block->arena == filter->own || block->arena == filter->also ||
           filter->admits(filter, block);
}

bool range_within(const Segment *segment, uint64_t offset, uint64_t size, const BlockFilter *filter)
{
    const Block *block = heap_block_at(segment, offset);

    for (; block_within(block, filter); block = block->next)
        if (block->offset + block->size >= offset + size)
            return true;
    return false;
}

typedef struct {
    const BlockFilter *filter;
    bool (*visit)(Run, void *);
    void *context;
} Walk;

static bool walk_tree(const Walk *walk, Block *root)
{
    for (Block *block = root; block; block = tree_next(root, block)) {
        if (block_within(block->prev, walk->filter))
            continue;
        Run run = {block, 0};
        for (Block *part = block; block_within(part, walk->filter); part = part->next)
            run.size += part->size;
        if (run.size && !walk->visit(run, walk->context))
            return false;
    }
    return true;
}

bool heap_visit_runs(const Account *account, SizeClass size_class, const BlockFilter *filter,
                     bool (*visit)(Run, void *), void *context)
{
    Walk walk = {filter, visit, context};

    for (const Arena *arena = account->arenas; arena; arena = arena->next) {
        const FreeList *list = &arena->lists[size_class];
        if (!arena_may_offer(arena, filter))
            continue;
        for (unsigned bin = 0; (bin = freelist_next_bin(list, bin)) < BIN_COUNT; bin++)
            if (!walk_tree(&walk, list->heads[bin]) || !walk_tree(&walk, bin_treap(list, bin)))
                return false;
    }
    return true;
}

/* Makes `offset` the start of a block, and returns that block. Both halves stay listed. */
static Block *cut_at(Heap *heap, Block *block, uint64_t offset)
{
    if (block->offset == offset)
        return block;
    freelist_remove(list_of(block), block);
    Block *rest = block_split(heap, block, offset - block->offset);
    freelist_insert(list_of(block), block);
    freelist_insert(list_of(rest), rest);
    return rest;
}

Block *range_unlist(Heap *heap, Segment *segment, uint64_t offset, uint64_t size,
                    const Arena *arena)
{
    Block *first = cut_at(heap, heap_block_at(segment, offset), offset);
    uint64_t end = offset + size;

    for (Block *block = first; block && block->offset < end; block = first->next) {
        if (block->offset + block->size > end)
            cut_at(heap, block, end);
        freelist_remove(list_of(block), block);
        recount(block, block_use(block), arena->idle_use);
        if (block != first)
            block_absorb_next(heap, first);
    }
    return first;
}

HeapStatus heap_assign(Heap *heap, Segment *segment, Range range, Arena *arena,
                       const BlockFilter *filter)
{
    bool mapped = arena->idle_use != USE_UNMAPPED;

    if (!nodes_reserve(heap, 2))
        return HEAP_NO_HOST_MEMORY;
    if (!range_within(segment, range.offset, range.size, filter) ||
        (!mapped && (range.offset | range.size) % HEAP_PAGE))
        return HEAP_REFUSED;
    for (const Block *block = heap_block_at(segment, range.offset);
         block && block->offset < range.offset + range.size; block = block->next)
        if (block_is_mapped(block) != mapped)
            return HEAP_REFUSED;
    block_enlist(heap, range_unlist(heap, segment, range.offset, range.size, arena), arena);
    return HEAP_OK;
}

static const Extent *extent_at(const Segment *segment, uint64_t offset)
{
    return segment->pages ? segment->pages[offset / HEAP_PAGE].extent : &segment->whole;
}

/* A wholly free segment can go back, and a wholly free page can be mapped wherever it is needed. */
static uint64_t bytes_in_partly_used_extents(Run run)
{
    uint64_t start = run.first->offset, end = start + run.size;
    const Extent *first = extent_at(run.first->segment, start);
    const Extent *last = extent_at(run.first->segment, end - 1);
    uint64_t head = first->offset < start ? first->offset + first->size - start : 0;
    uint64_t tail = end < last->offset + last->size ? end - last->offset : 0;

    return MIN(head + tail, run.size);
}

static bool count_cached(Run run, void *context)
{
    Census *census = context;
    const Block *block = run.first;
    uint64_t pieces = 0, fragmented = bytes_in_partly_used_extents(run);

    for (uint64_t left = run.size; left; left -= block->size, block = block->next) {
        census->largest_free = MAX(census->largest_free, block->size);
        /* A stream's own blocks serve together, even where only one of them has crossed. */
        pieces += block == run.first || block->arena->stream != block->prev->arena->stream;
    }
    census->free_blocks += pieces;
    census->fragments += fragmented ? pieces : 0;
    census->fragmented_bytes += fragmented;
    return true;
}

static bool count_stretch_after(Run run, void *context)
{
    Census *census = context;
    const Block *block = run.first;

    for (uint64_t left = run.size; left; block = block->next)
        left -= block->size;
    census->segments += block != NULL;
    return true;
}

bool heap_admits_all(const BlockFilter *filter, const Block *block)
{
    return filter && block;
}

void heap_census(const Account *account, Census *census)
{
    const BlockFilter cached = {.admits = heap_admits_all};
    const BlockFilter unmapped = {.own = account->transit, .unmapped = true};

    for (const Segment *segment = account->segments; segment; segment = segment->next)
        census->segments += block_is_mapped(segment->first);
    for (SizeClass size_class = 0; size_class < CLASS_COUNT; size_class++) {
        heap_visit_runs(account, size_class, &cached, count_cached, census);
        heap_visit_runs(account, size_class, &unmapped, count_stretch_after, census);
    }
}
