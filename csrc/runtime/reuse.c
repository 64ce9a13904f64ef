#include "reuse.h"
#include "core.h"
#include "fences.h"
#include "pinned.h"

static bool is_synced(int device, Epoch freed_at)
{
    return device != HOST && freed_at <= synced_epochs[device];
}

bool has_passed(int device, const Stream *own, const Stream *followed, Epoch born, Epoch freed_at)
{
    if (is_synced(device, freed_at))
        return true;
    if (own && own != followed && freed_at > own->done)
        return false;
    for (Link *link = active_streams.next; link != &active_streams; link = link->next) {
        const Stream *stream = OWNER_OF(Stream, active, link);
        if (stream != followed && stream_busy_within(stream, born, freed_at))
            return false;
    }
    return true;
}

/* Says whether tier 2 still keeps the block apart. A stream does not count if it has merely stayed
 * current on some other thread. */
static bool is_still_crossed(const Block *block)
{
    if (is_synced(device_of(block), block->freed_at))
        return false;
    for (Link *link = active_streams.next; link != &active_streams; link = link->next) {
        const Stream *stream = OWNER_OF(Stream, active, link);
        if (stream != block->arena->stream && stream->touched_at >= block->born &&
            stream_busy_within(stream, block->born, block->freed_at))
            return true;
    }
    return block->exported;
}

/* Says whether a fence can follow the work of the block's own stream. */
static bool is_fenceable(const Block *block)
{
    const Stream *own = block->arena->stream;
    bool is_unseen = own && (own->key == ANY_STREAM || (own->kind == KIND_EXTERNAL && !own->users));

    return !is_unseen || block->freed_at <= stream_marked(own);
}

/* Says whether taking the block would pin a large segment of another stream, which may then need a
 * new one. */
static bool is_new_loan(const Block *block, const Stream *borrower)
{
    const Segment *segment = block->segment;

    return block->arena->kind == ARENA_STREAM && block->arena->stream != borrower &&
           segment->size_class == CLASS_LARGE && !segment->pages && !segment->is_lent;
}

bool filter_admits(const BlockFilter *blocks, const Block *block)
{
    const Filter *filter = (const Filter *)blocks;
    const Arena *arena = block->arena;
    const Stream *owner = arena->stream;
    bool is_own = owner && owner == filter->stream;

    if (block->freed_at > filter->freed_by || filter->reach == REACH_NONE)
        return false;
    if (filter->reach >= REACH_STREAM)
        return is_own || filter->reach == REACH_ALL;
    if (is_own && arena->kind == ARENA_STREAM) {
        if (arena->crossed != arena || block->freed_at <= filter->crossed_by ||
            !is_still_crossed(block))
            return true;
    } else if (filter->reach == REACH_OWN) {
        return false;
    } else if (owner && arena->kind == ARENA_STREAM) {
        bool is_live = owner->kind != KIND_ENDED && (owner->kind != KIND_EXTERNAL || owner->users);
        if ((is_live && !filter->lends) ||
            (filter->most_pinned && block->segment->size > filter->most_pinned &&
             is_new_loan(block, filter->stream)))
            return false;
    }
    if (is_synced(device_of(block), block->freed_at))
        return true;
    if (block->exported && !filter->exported)
        return false;
    return filter->reach == REACH_FENCEABLE
               ? is_fenceable(block)
               : has_passed(device_of(block), owner, filter->stream, block->born, block->freed_at);
}

/* Returns the epoch by which a crossed block must have been freed to serve the request: CuPy's pool
 * would have overwritten a block that is no older. With `in_a_pinch`, any block will do if CuPy's
 * pool would not grow and this one cannot afford to. The model leaves small requests out, but
 * CuPy's pool can have no chunk for one that is larger than all before it. */
static Epoch may_cross_until(const Arena *arena, uint64_t size, bool in_a_pinch)
{
    const Block *fit = size > HEAP_SMALL_MAX ? model_fit(arena, size) : NULL;

    if (!fit && size > arena->largest_small)
        return 0;
    if (in_a_pinch && core_credit(arena, size) < (fit ? size : FREE_CREDIT / 2))
        return HEAP_NEVER;
    return fit ? MAX(fit->freed_at, arena->overwritten_until) : 0;
}

/* A chunk of CuPy's pool may lie in pieces here, of which only some have crossed. */
static bool has_crossed_pieces(const Arena *arena, uint64_t size)
{
    const Block *least = arena->crossed ? heap_best_fit(arena->crossed, CLASS_LARGE, 1) : NULL;
    return least && least->size < size;
}

static bool cupy_fits_better(const Arena *arena, uint64_t size, const Block *best)
{
    const Block *cupys = model_fit(arena, size);
    return cupys &&
           best->size > cupys->size + (best->segment->pages ? 0 : cupys->size / 8) + HEAP_PAGE;
}

Block *reuse_own(Arena *arena, uint64_t requested)
{
    uint64_t size = heap_round(requested);
    SizeClass size_class = heap_class_of(size);
    Block *crossed = heap_best_fit(arena->crossed, size_class, size);
    Block *clean = heap_best_fit(arena, size_class, size);
    Block *best = crossed && (!clean || crossed->size < clean->size) ? crossed : clean;

    if (!best)
        return NULL;
    if (size_class == CLASS_LARGE && has_crossed_pieces(arena, size) &&
        cupy_fits_better(arena, size, best))
        return NULL;
    if (best == crossed) {
        bool is_exact = crossed->size == size && size <= arena->largest_small;
        if (!is_still_crossed(crossed))
            heap_move(&heap, crossed, arena);
        else if (is_exact || crossed->freed_at <= may_cross_until(arena, size, true))
            return heap_take_from(&heap, arena, crossed, requested);
        else if (size_class == CLASS_LARGE) /* A worse fit would cost more than a fence. */
            return NULL;
    }
    return heap_take(&heap, arena, size_class, requested, true);
}

/* A segment that has been lent once counts against the credit for as long as it stays. */
static uint64_t most_pinned(const Arena *arena, uint64_t size)
{
    uint64_t credit = core_credit(arena, size);
    return size + credit - MIN(credit, arena->account->lent);
}

void reuse_uncross(Arena *arena, SizeClass size_class, size_t effort)
{
    Block *block;

    for (uint64_t size = 1;
         effort-- && (block = heap_best_fit(arena->crossed, size_class, size));) {
        if (is_still_crossed(block))
            size = block->size + 1;
        else
            heap_move(&heap, block, arena);
    }
}

static void note_loan(const Block *block, const Arena *borrower)
{
    if (is_new_loan(block, borrower->stream)) {
        block->segment->is_lent = true;
        borrower->account->lent += block->segment->size;
    }
}

Block *reuse_segment(Arena *arena, Want want, Filter filter)
{
    uint64_t requested = want.size;

    if (has_crossed_pieces(arena, requested))
        return NULL; /* The stream's own memory is used first. */
    want.size = heap_round(requested);
    filter.most_pinned = most_pinned(arena, want.size);
    Block *block = heap_find_segment(arena->account, &want, &filter.blocks);
    if (!block)
        return NULL;
    note_loan(block, arena);
    heap_move(&heap, block, arena);
    return heap_take(&heap, arena, want.size_class, requested, false);
}

static HeapStatus take_within(Arena *arena, Want want, Filter filter, Block **block)
{
    uint64_t requested = want.size;

    want.size = heap_round(requested);
    want.any_will_do = !block;
    want.owner = filter.reach == REACH_OWN ? arena->stream : NULL;
    Fit fit = heap_find(arena->account, &want, &filter.blocks);
    if (!fit.first || !block)
        return fit.first ? HEAP_OK : HEAP_REFUSED;

    Segment *segment = fit.first->segment;
    note_loan(fit.first, arena);
    /* The block starts a new life only if no part of it is still crossed. */
    Filter passed = filter;
    passed.crossed_by = 0;
    filter.blocks.in_use = true;
    HeapStatus status =
        heap_take_at(&heap, arena, segment, fit.offset, requested, &passed.blocks, block);
    if (status == HEAP_REFUSED)
        status = heap_take_at(&heap, arena, segment, fit.offset, requested, &filter.blocks, block);
    return status;
}

/* The stream's own memory is tried first, since a lender may come to miss what it has lent. */
HeapStatus reuse_any(Arena *arena, Want want, Filter filter, Block **block)
{
    uint64_t size = heap_round(want.size);
    bool may_cross = block && arena->crossed && filter.stream == arena->stream && filter.reach;
    HeapStatus status = HEAP_REFUSED;
    Filter own = filter;

    own.reach = REACH_OWN;
    own.crossed_by = may_cross ? may_cross_until(arena, size, false) : 0;
    filter.most_pinned = want.limit_waste ? most_pinned(arena, size) : 0;
    if (may_cross)
        status = take_within(arena, want, own, block);
    if (status == HEAP_REFUSED)
        status = take_within(arena, want, filter, block);
    if (status == HEAP_REFUSED && may_cross &&
        (own.crossed_by = may_cross_until(arena, size, true)))
        status = take_within(arena, want, own, block);
    return status;
}

/* A thread that uses several devices goes from one's current stream to another's unseen. */
static inline bool has_switched(const Thread *thread, Epoch since)
{
    return thread && (thread->switched_at >= since || thread->current.count > 1);
}

static void touch_current_streams(Thread *thread)
{
    for (size_t i = 0; thread && thread->current.count > 1 && i < thread->current.count; i++) {
        Stream *stream = ((Current *)thread->current.items)[i].stream;
        if (stream && stream->used_from != HEAP_NEVER)
            stream_touch(stream, thread);
    }
}

static __attribute__((noinline)) bool set_apart(Block *block, Thread *thread)
{
    Arena *arena = block->arena;
    Thread *maker = block->maker;

    touch_current_streams(maker);
    touch_current_streams(thread);
    block->exported |=
        (maker && maker->unseen_at >= block->born) || (thread && thread->unseen_at >= block->born);
    if (arena->kind != ARENA_STREAM || arena->successor)
        return true;
    if (!arena->crossed) {
        if (!(arena->crossed = arena_new(&heap, arena->account, ARENA_STREAM, arena->stream, 0))) {
            heap_defer(&heap, block, BLOCK_LOST);
            return false;
        }
        arena->crossed->crossed = arena->crossed;
        arena_release(&heap, arena->crossed); /* The account keeps it. */
    }
    if (block->size <= HEAP_SMALL_MAX)
        arena->largest_small = MAX(arena->largest_small, block->size);
    heap_redirect(&heap, block, arena->crossed);
    return true;
}

/* Records a free away from the block's own stream. Returns whether that makes the block crossed. */
static __attribute__((noinline)) bool note_free_elsewhere(Block *block, Thread *thread,
                                                          const Place *place)
{
    Stream *own = block->arena->stream, *here = stream_find(place->device, place->stream);

    if (place->stream == NO_STREAM) {
        /* The client does not report its streams, so the block may have been used until now. */
        block->exported |= block->born < own->began;
        here = own->kind == KIND_EXTERNAL ? own : NULL;
    }
    if (here && (!here->users || here != own)) {
        stream_touch(here, thread);
        heap.now++;
    }
    return place->stream != NO_STREAM;
}

bool reuse_sort(Block *block, Thread *thread, const Place *place)
{
    Stream *own = block->arena->stream;
    bool has_crossed = place->stream != own->key && note_free_elsewhere(block, thread, place);

    stream_want(own, heap.now);
    if (LIKELY(thread))
        thread->named = NULL;
    if (UNLIKELY(has_crossed || block->exported || has_switched(block->maker, block->born) ||
                 has_switched(thread, block->born)))
        return set_apart(block, thread);
    /* If no other stream was in use, the block's `born` must not count in a merge. Otherwise the
     * merged stamps could span a job that overlapped neither part. */
    if (last_switch < block->born && streams_current == (own->users > 0) &&
        block->arena->kind == ARENA_STREAM && !block->arena->successor)
        block->born = HEAP_NEVER;
    return true;
}

/* Device memory waits for every thread's work, as Numba's own frees do. CuPy's pinned pool waits
 * for nothing, so a pinned buffer waits only for the streams that may have used it. */
Deferred *reuse_defer(Block *block, const Thread *thread)
{
    const Thread *maker = block->maker;
    Epoch born = block->born, now = heap.now;
    bool is_pinned = device_of(block) == HOST;
    Deferred *deferred = deferred_new(block);
    bool is_explained = false;

    if (is_pinned) {
        model_unpin(core_of(block->segment->account)->model, block->requested, heap.now++);
        is_explained = pinned_hold_for_copies(deferred, block);
    }
    for (Link *link = active_streams.next; link != &active_streams; link = link->next) {
        Stream *stream = OWNER_OF(Stream, active, link);
        if (!stream_busy_within(stream, born, now))
            continue;
        Epoch until =
            stream->used_from <= now ? now : MIN(stream->used_until, stream_marked(stream));
        bool has_copied = stream->copied.first <= born && born <= stream->copied.last;
        if (!is_pinned || (has_copied && !is_explained))
            deferred_hold(deferred, stream, until);
        else if (stream->permanent || thread_used(maker, stream, born) ||
                 thread_used(thread, stream, born))
            deferred_guess(deferred, stream, until);
    }
    return deferred;
}
