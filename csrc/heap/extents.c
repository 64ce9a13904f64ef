/* What the driver can take back by itself: whole segments, and the pages of expandable ones. */
#include "internal.h"

uint64_t pages_recount(const Block *block, bool cached)
{
    uint64_t offset = block->offset, end = offset + block->size, idle = 0;

    while (offset < end) {
        Extent *page = block->segment->pages[offset / HEAP_PAGE].extent;
        uint64_t stop = MIN(page->offset + page->size, end);
        idle += extent_recount(page, stop - offset, cached);
        offset = stop;
    }
    return idle;
}

static void point_table_at(const Extent *page, Extent *entry)
{
    for (uint64_t done = 0; done < page->size; done += HEAP_PAGE)
        page->segment->pages[(page->offset + done) / HEAP_PAGE].extent = entry;
}

bool extent_within(const Extent *extent, const BlockFilter *filter)
{
    return extent->segment && range_within(extent->segment, extent->offset, extent->size, filter);
}

Extent *extent_after(Segment *segment, const Extent *previous)
{
    if (!segment->pages)
        return previous ? NULL : &segment->whole;
    uint64_t offset = previous ? previous->offset + previous->size : 0;
    for (; offset < segment->size; offset += HEAP_PAGE)
        if (segment->pages[offset / HEAP_PAGE].extent)
            return segment->pages[offset / HEAP_PAGE].extent;
    return NULL;
}

/* Takes a page out of the heap, leaving its addresses in transit. Needs two nodes. */
static void page_unlink(Heap *heap, Extent *page)
{
    Arena *transit = page->segment->account->transit;

    block_enlist(heap, range_unlist(heap, page->segment, page->offset, page->size, transit),
                 transit);
    point_table_at(page, NULL);
    ring_remove(&page->idle);
    page->segment = NULL;
}

HeapStatus page_add(Heap *heap, Extent *page, Segment *segment, Arena *arena, Extent *moved,
                    const BlockFilter *filter)
{
    Arena *transit = segment->account->transit;

    if (!nodes_reserve(heap, 4))
        return HEAP_NO_HOST_MEMORY;
    if (page->segment || !segment->pages || arena->idle_use == USE_UNMAPPED ||
        !range_within(segment, page->offset, page->size, &(BlockFilter){.own = transit}) ||
        (moved && !extent_within(moved, filter)))
        return HEAP_REFUSED;
    IdleExtent stamps =
        moved ? extent_describe(moved) : (IdleExtent){NULL, HEAP_NEVER, HEAP_FIRST_EPOCH};
    if (moved)
        page_unlink(heap, moved);
    page->idle_at = moved && extent_in_reserve(moved) ? HEAP_NEVER : page->size;
    page->segment = segment;
    page->cached = 0;
    point_table_at(page, page);
    Block *block = range_unlist(heap, segment, page->offset, page->size, arena);
    block->born = stamps.born;
    block->freed_at = stamps.freed_at;
    block->exported = false;
    block_enlist(heap, block, arena);
    return HEAP_OK;
}

HeapStatus page_remove(Heap *heap, Extent *page, const BlockFilter *filter)
{
    if (!nodes_reserve(heap, 2))
        return HEAP_NO_HOST_MEMORY;
    if (extent_in_reserve(page) || !extent_within(page, filter))
        return HEAP_REFUSED;
    page_unlink(heap, page);
    return HEAP_OK;
}

IdleExtent extent_describe(Extent *extent)
{
    IdleExtent found = {extent, HEAP_NEVER, 0};
    const Block *block = heap_block_at(extent->segment, extent->offset);

    for (; block && block->offset < extent->offset + extent->size; block = block->next) {
        if (block->state == BLOCK_FREE) {
            found.born = MIN(block->born, found.born);
            found.freed_at = MAX(block->freed_at, found.freed_at);
        }
    }
    return found;
}

bool heap_visit_idle(Account *account, const BlockFilter *filter, size_t effort,
                     bool (*visit)(IdleExtent, void *), void *context)
{
    Link *ring = &account->idle_extents, *link = ring->next;
    bool going = true;

    while (link != ring && going && effort && !account->paused_parent) {
        Extent *extent = OWNER_OF(Extent, idle, link);
        link = link->next;
        if (extent->cached < extent->idle_at)
            ring_remove(&extent->idle);
        else if (extent_within(extent, filter))
            going = visit(extent_describe(extent), context);
        else
            effort--;
    }
    if (!effort)
        ring_turn_to(ring, link);
    return going;
}

bool heap_visit_extents(Account *account, const BlockFilter *filter,
                        bool (*visit)(IdleExtent, void *), void *context)
{
    for (Segment *segment = account->segments; segment; segment = segment->next)
        for (Extent *extent = NULL; (extent = extent_after(segment, extent));)
            if ((!filter || extent_within(extent, filter)) &&
                !visit(extent_describe(extent), context))
                return false;
    return true;
}

void account_set_reserve(Account *account, Range addresses)
{
    uint64_t idle = 0;

    account->reserve = 0;
    for (Segment *segment = account->segments; segment; segment = segment->next) {
        for (Extent *extent = NULL; (extent = extent_after(segment, extent));) {
            bool inside = segment->address + extent->offset - addresses.offset < addresses.size;
            uint64_t cached = extent->cached;
            idle += extent_recount(extent, cached, false);
            extent->idle_at = inside ? HEAP_NEVER : extent->size;
            idle += extent_recount(extent, cached, true);
            account->reserve += inside ? extent->size : 0;
        }
    }
    for (; account; account = account->parent)
        account->totals.idle += idle;
}
