/* The invariant checker: recounts everything from the blocks, trusting nothing. */
#include "internal.h"

#define REQUIRE(condition, complaint) \
    do { \
        if (!(condition)) \
            return complaint; \
    } while (0)

#define REQUIRE_SOUND(check) \
    do { \
        const char *complaint = (check); \
        if (complaint) \
            return complaint; \
    } while (0)

typedef struct {
    Totals totals;
    uint64_t free_blocks, listed_blocks, lost_blocks, reserve;
} Recount;

static const char *check_block(const Block *block, Recount *seen)
{
    REQUIRE(block->size && block->size % HEAP_UNIT == 0, "a block's size is not in whole units");
    REQUIRE(block->state <= BLOCK_LOST, "a block is in no known state");
    REQUIRE(block->arena->account == block->segment->account, "a block is in another account");
    seen->totals.bytes[block_use(block)] += block->size;
    seen->lost_blocks += block->state == BLOCK_LOST;
    if (block->state == BLOCK_FREE) {
        REQUIRE(!block->graphs, "a graph uses a free block");
        REQUIRE(!block->arena->successor, "a free block is in a retired arena");
        REQUIRE(block->arena->crossed == block->arena || !block_merges(block, block->next),
                "free neighbours are not merged");
        REQUIRE(*block->link == block, "a free block is not in a free list");
        REQUIRE(block_use(block) != USE_CACHED || list_of(block)->stocked.next,
                "no search would find a free list's cache");
        seen->free_blocks++;
    } else if (block->state == BLOCK_ALLOCATED) {
        REQUIRE(heap_round(block->requested) == block->size, "a block is not split exactly");
        seen->totals.requested += block->requested;
        seen->totals.live_blocks++;
    }
    return NULL;
}

static const char *check_extent(const Extent *extent, const Block *block, Recount *seen)
{
    uint64_t end = extent->offset + extent->size, cached = 0;

    REQUIRE(extent->segment == block->segment, "an extent is in the wrong segment");
    for (; block && block->offset < end; block = block->next) {
        REQUIRE(block_is_mapped(block), "an extent has a hole");
        if (block_use(block) == USE_CACHED)
            cached += MIN(block->offset + block->size, end) - MAX(block->offset, extent->offset);
    }
    REQUIRE(cached == extent->cached, "an extent's cached bytes are miscounted");
    REQUIRE(cached < extent->idle_at || extent->idle.next, "an idle extent is not listed");
    seen->reserve += extent_in_reserve(extent) ? extent->size : 0;
    seen->totals.idle += cached == extent->size && !extent_in_reserve(extent) ? cached : 0;
    return NULL;
}

/* Checks the pages that start in a mapped block. */
static const char *check_pages(const Block *block, Recount *seen)
{
    uint64_t offset = block->offset - block->offset % HEAP_PAGE;

    for (; offset < block->offset + block->size; offset += HEAP_PAGE) {
        const Extent *page = block->segment->pages[offset / HEAP_PAGE].extent;
        REQUIRE(page && offset - page->offset < page->size, "mapped addresses have no page");
        if (page->offset == offset && offset >= block->offset)
            REQUIRE_SOUND(check_extent(page, block, seen));
    }
    return NULL;
}

static const char *check_segment(const Segment *segment, Recount *seen)
{
    uint64_t offset = 0;
    const Block *previous = NULL;

    for (const Block *block = segment->first; block; previous = block, block = block->next) {
        REQUIRE(block->segment == segment && block->serial == segment->serial,
                "a block is in the wrong segment");
        REQUIRE(block->prev == previous, "a block's neighbours disagree");
        REQUIRE(block->offset == offset, "blocks overlap or leave a gap");
        REQUIRE_SOUND(check_block(block, seen));
        offset += block->size;
    }
    REQUIRE(offset == segment->size, "blocks do not fill their segment");
    if (!segment->pages)
        return check_extent(&segment->whole, segment->first, seen);
    for (const Block *block = segment->first; block; block = block->next)
        if (block_is_mapped(block))
            REQUIRE_SOUND(check_pages(block, seen));
    return NULL;
}

typedef struct {
    const FreeList *list;
    unsigned bin;
    const Block *previous;
    Recount *seen;
} TreeWalk;

static const char *check_listed(Block *const *link, TreeWalk *walk)
{
    const Block *block = *link;

    REQUIRE(block->state == BLOCK_FREE, "a listed block is not free");
    REQUIRE(block->link == link, "a listed block does not know its place");
    REQUIRE(list_of(block) == walk->list && bin_of(block->size) == walk->bin,
            "a block is in the wrong bin");
    walk->seen->listed_blocks++;
    return NULL;
}

static const char *check_treap(Block *const *link, uint64_t max_priority, TreeWalk *walk)
{
    const Block *block = *link;

    if (!block)
        return NULL;
    REQUIRE_SOUND(check_listed(link, walk));
    REQUIRE(treap_priority(block) <= max_priority, "a bin is out of balance");
    REQUIRE_SOUND(check_treap(&block->child[LESSER], treap_priority(block), walk));
    REQUIRE(!walk->previous || block_precedes(walk->previous, block), "a bin is out of order");
    walk->previous = block;
    return check_treap(&block->child[GREATER], treap_priority(block), walk);
}

static const char *check_heaps(Block *const *link, const Block *above, TreeWalk *walk)
{
    for (; *link; link = &(*link)->child[BESIDE]) {
        REQUIRE_SOUND(check_listed(link, walk));
        REQUIRE(!above || walk->bin < ONE_SIZE_BINS, "a shared bin holds a heap");
        REQUIRE(!above || block_precedes(above, *link), "a heap is out of order");
    }
    return NULL;
}

static const char *check_bin(TreeWalk *walk)
{
    Block *const *head = &walk->list->heads[walk->bin];

    /* Each list is checked before the walk steps into it. */
    REQUIRE_SOUND(check_heaps(head, NULL, walk));
    for (const Block *block = *head; block; block = tree_next(*head, block))
        REQUIRE_SOUND(check_heaps(&block->child[BELOW], block, walk));
    if (walk->bin < ONE_SIZE_BINS)
        return NULL;
    return check_treap(&walk->list->treaps[walk->bin - ONE_SIZE_BINS], UINT64_MAX, walk);
}

static const char *check_list(const FreeList *list, Recount *seen)
{
    for (unsigned word = 0; word < BIN_WORDS; word++) {
        uint64_t occupied = 0;
        for (unsigned bin = word * 64; bin < (word + 1) * 64; bin++) {
            if (!list->heads[bin] && !bin_treap(list, bin))
                continue;
            occupied |= UINT64_C(1) << bin % 64;
            TreeWalk walk = {list, bin, NULL, seen};
            REQUIRE_SOUND(check_bin(&walk));
        }
        REQUIRE(list->occupied[word] == occupied &&
                    (list->occupied_words >> word & 1) == (occupied != 0),
                "the bitmap disagrees with the bins");
    }
    return NULL;
}

const char *heap_check(const Account *account)
{
    const Totals *totals = &account->totals;
    Recount seen = {0};

    for (const Segment *segment = account->segments; segment; segment = segment->next) {
        REQUIRE(segment->account == account, "a segment is in the wrong account");
        REQUIRE_SOUND(check_segment(segment, &seen));
    }
    for (const Arena *arena = account->arenas; arena; arena = arena->next)
        for (SizeClass size_class = 0; size_class < CLASS_COUNT; size_class++)
            REQUIRE_SOUND(check_list(&arena->lists[size_class], &seen));

    REQUIRE(seen.listed_blocks == seen.free_blocks, "the free lists miss or invent a block");
    for (Use use = 0; use < USE_COUNT; use++)
        REQUIRE(seen.totals.bytes[use] == totals->bytes[use], "bytes are miscounted");
    REQUIRE(seen.totals.idle == totals->idle, "idle bytes are miscounted");
    REQUIRE(seen.reserve == account->reserve, "the reserve is miscounted");
    REQUIRE(seen.totals.requested == totals->requested, "requested bytes are miscounted");
    REQUIRE(seen.totals.live_blocks == totals->live_blocks &&
                seen.lost_blocks == account->lost_blocks,
            "blocks are miscounted");
    REQUIRE(totals->bytes[USE_ALLOCATED] <= totals->window_peak &&
                totals->window_peak <= totals->peak_allocated &&
                heap_reserved(totals) <= totals->peak_reserved,
            "a peak is below the present figure");
    return NULL;
}
