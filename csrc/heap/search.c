/* Finding a block by its address, and room for a request that no one free block can serve. */
#include "internal.h"

enum { MAX_NEIGHBOURS = 64 };

/* Nodes are never given back to the host, so a stale hint is safe to read. */
static bool is_good_hint(const Block *hint, const Segment *segment, size_t page, uint64_t offset)
{
    return hint && hint->segment == segment && hint->offset <= offset &&
           hint->offset + hint->size > page * HEAP_PAGE;
}

Block *heap_block_at(const Segment *segment, uint64_t offset)
{
    Block *block = segment->first;

    if (offset >= segment->size)
        return NULL;
    for (size_t page = segment->pages ? offset / HEAP_PAGE + 1 : 0; page--;) {
        if (is_good_hint(segment->pages[page].hint, segment, page, offset)) {
            block = segment->pages[page].hint;
            break;
        }
    }
    for (; block; block = block->next) {
        if (segment->pages)
            segment->pages[block->offset / HEAP_PAGE].hint = block;
        if (block->offset + block->size > offset)
            break;
    }
    if (block && segment->pages)
        segment->pages[offset / HEAP_PAGE].hint = block;
    return block;
}

typedef struct {
    const BlockFilter *filter;
    const Want *want;
    Fit best;
    uint64_t best_span;
} Search;

static bool is_idle(const Search *search, const Block *block)
{
    return block_within(block, search->filter) && block_is_mapped(block);
}

static bool beats_best(const Search *search, Fit fit, uint64_t span)
{
    Fit best = search->best;

    if (!best.first || fit.unmapped != best.unmapped)
        return !best.first || fit.unmapped < best.unmapped;
    if (span != search->best_span)
        return span < search->best_span;
    return fit.first->serial != best.first->serial ? fit.first->serial < best.first->serial
                                                   : fit.offset < best.offset;
}

/* Tries the request at an offset. `run_end` is the end of the idle memory that it starts in. */
static void try_at(Search *search, Block *first, uint64_t offset, uint64_t run_end)
{
    uint64_t end = offset + search->want->size, reached = offset;
    Fit fit = {first, offset, 0};

    for (const Block *block = first; reached < end; block = block->next) {
        if (!block_within(block, search->filter))
            return;
        reached = block->offset + block->size;
        if (!block_is_mapped(block))
            fit.unmapped += pages_under(block, offset, end).size;
    }
    if (search->want->limit_waste && is_too_large(first->segment, search->want->size))
        return;
    uint64_t span = MAX(reached, run_end) - first->offset;
    if (beats_best(search, fit, span)) {
        search->best = fit;
        search->best_span = span;
    }
}

/* Cheaply rules out blocks that cannot beat the best fit so far, since the filter costs far
 * more. */
static bool is_promising(const Search *search, const Block *block)
{
    bool has_fit = search->best.first && !search->best.unmapped;
    uint64_t size = search->want->size, around = block->size;

    if (has_fit && (search->want->any_will_do || block->size > search->best_span))
        return false;
    const Block *before = block->prev, *after = block->next;
    for (; around < size && before && before->state == BLOCK_FREE; before = before->prev)
        around += before->size * (search->filter->unmapped || block_is_mapped(before));
    for (; around < size && after && after->state == BLOCK_FREE; after = after->next)
        around += after->size * (search->filter->unmapped || block_is_mapped(after));
    return around >= size;
}

/* Tries the request at each end of the idle memory around a block. */
static void try_around(Search *search, Block *block)
{
    Block *first = block, *last = block;

    if (!is_promising(search, block) || !block_within(block, search->filter))
        return;
    for (int i = 0; i < MAX_NEIGHBOURS && is_idle(search, first->prev); i++)
        first = first->prev;
    for (int i = 0; i < MAX_NEIGHBOURS && is_idle(search, last) && is_idle(search, last->next); i++)
        last = last->next;

    uint64_t end = last->offset + last->size, size = search->want->size;
    if (search->filter->unmapped || end - first->offset >= size)
        try_at(search, first, first->offset, end);
    if (!search->filter->unmapped || !block_is_mapped(block) || end < size ||
        end - size >= first->offset)
        return;
    while (first->offset > end - size && block_within(first->prev, search->filter))
        first = first->prev;
    if (first->offset <= end - size)
        try_at(search, first, end - size, end);
}

static size_t try_bin(Search *search, const FreeList *list, unsigned bin, size_t effort)
{
    Block *roots[] = {list->heads[bin], bin_treap(list, bin)};

    for (Block **root = roots; root < roots + 2; root++)
        for (Block *block = *root; block && effort; block = tree_next(*root, block), effort--)
            try_around(search, block);
    return effort;
}

/* The blocks nearest the request in size are the likeliest, alone or with their neighbours. */
static void try_list(Search *search, FreeList *list)
{
    Block *best_fit = freelist_best_fit(list, search->want->size);
    unsigned middle = bin_of(search->want->size);
    size_t effort = search->want->effort;

    if (best_fit)
        try_around(search, best_fit);
    for (unsigned bin = middle; effort && (bin = freelist_next_bin(list, bin)) < BIN_COUNT; bin++)
        effort = try_bin(search, list, bin, effort);
    effort = search->want->effort;
    for (unsigned bin = middle; effort && (bin = freelist_previous_bin(list, bin)) < BIN_COUNT;)
        effort = try_bin(search, list, bin, effort);
}

Fit heap_find(Account *account, const Want *want, const BlockFilter *filter)
{
    Search search = {.filter = filter, .want = want};
    const Arena *named[] = {filter->own, filter->also, filter->unmapped ? account->holes : NULL};
    Link *ring = &account->stocked[want->size_class], *link = ring->next;

    for (size_t i = 0; i < sizeof named / sizeof *named; i++)
        if (named[i] && named[i]->lists && named[i]->account == account)
            try_list(&search, &named[i]->lists[want->size_class]);
    for (size_t effort = want->effort; link != ring && effort;) {
        FreeList *list = OWNER_OF(FreeList, stocked, link);
        link = link->next;
        if (!list->occupied_words || list->arena->idle_use != USE_CACHED) {
            ring_remove(&list->stocked);
            continue;
        }
        if (want->owner && list->arena->stream != want->owner)
            continue;
        if (arena_may_offer(list->arena, filter))
            try_list(&search, list);
        effort--;
    }
    if (!search.best.first)
        ring_turn_to(ring, link);
    return search.best;
}

Block *heap_find_segment(const Account *account, const Want *want, const BlockFilter *filter)
{
    const Link *ring = &account->stocked[want->size_class], *link = ring->next;
    Block *best = NULL;

    for (size_t effort = want->effort; link != ring && effort; link = link->next, effort--) {
        Block *block = freelist_best_fit(OWNER_OF(FreeList, stocked, link), want->size);
        if (block && (!best || block_precedes(block, best)) &&
            block->arena->idle_use == USE_CACHED && block_within(block, filter))
            best = block;
    }
    return best && best->size == best->segment->size && !is_too_large(best->segment, want->size)
               ? best
               : NULL;
}
