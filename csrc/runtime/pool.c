#include "pool.h"
#include "captures.h"
#include "fences.h"
#include "reuse.h"
#include "tracking.h"

/* Returns NULL if the slow path must see the request. */
static inline Arena *arena_for(Routes *routes, Stream *stream, const Place *place)
{
    Account *account = *routes_account(routes, place->device);
    Route *route = routes_find(routes, stream, place);

    if (UNLIKELY(!account ||
                 account->totals.bytes[USE_ALLOCATED] < core_of(account)->start_over_below))
        return NULL;
    if (UNLIKELY(!route) && !place->capture)
        route = routes_get(routes, account, stream, NULL);
    return LIKELY(route) ? route->arena : NULL;
}

static inline Block *take_own(Arena *arena, uint64_t size)
{
    return UNLIKELY(arena->crossed) ? reuse_own(arena, size)
                                    : heap_take(&heap, arena, heap_class_of(size), size, true);
}

/* Serves a request that the stream's own best fit could not, from any cache of the pool. It fences
 * only if that could free up a fit. */
static __attribute__((noinline)) Block *borrow(Routes *routes, Stream *stream, const Place *place,
                                               uint64_t size, bool device_is_current)
{
    Arena *arena = arena_for(routes, stream, place);
    Want want = {size, heap_class_of(size), true, .effort = USUAL_EFFORT};
    Filter passed = {{.admits = filter_admits},
                     REACH_PASSED,
                     stream,
                     HEAP_NEVER,
                     .lends = routes->share_streams};
    Filter fenceable = passed;
    const uint64_t *bytes = arena->account->totals.bytes;
    Block *block = reuse_segment(arena, want, passed);

    if (block)
        return block;
    fenceable.reach = REACH_FENCEABLE;
    bool may_fit = bytes[USE_CACHED] >= size && reuse_any(arena, want, fenceable, NULL) == HEAP_OK;
    if (may_fit && !arena->crossed && reuse_any(arena, want, passed, &block) == HEAP_OK)
        return block;
    if (may_fit || bytes[USE_PENDING]) {
        int device = place->device == HOST ? this_thread->last->device : place->device;
        fence_run(&(Fence){may_fit ? ASK_OTHERS : ASK_HOLDING, device, stream,
                           .is_current = device_is_current || place->device == HOST});
        if (!(arena = arena_for(routes, stream, place)))
            return NULL;
        if (arena->crossed)
            reuse_uncross(arena, want.size_class, USUAL_EFFORT);
        if ((block = take_own(arena, size)) || (block = reuse_segment(arena, want, passed)))
            return block;
    }
    reuse_any(arena, want, passed, &block);
    return block;
}

Block *pool_alloc(Routes *routes, uint64_t size, const Place *place, bool is_current, Stack *stack)
{
    Block *block = NULL;

    runtime_lock();
    Thread *thread = this_thread;
    Stream *stream = LIKELY(thread) ? thread->last : NULL;
    if (UNLIKELY(!stream || stream->key != place->stream || stream->device != place->device ||
                 !stream_keeps_identity(stream) || (is_current && !stream->users))) {
        stream = is_current ? stream_enter(place) : stream_visit(place);
        thread = this_thread;
    }
    Arena *arena = LIKELY(stream) ? arena_for(routes, stream, place) : NULL;
    bool is_hit = LIKELY(arena) && (block = take_own(arena, size));
    if (UNLIKELY(!is_hit) && arena && !place->capture)
        block = borrow(routes, stream, place, size, is_current);
    core_record_take(block, thread, stack, is_hit);
    runtime_unlock();
    return block;
}

/* Says whether a capture may have recorded a use of the block that does not come before its reuse.
 * One capture's temporaries are of no use to another thread's. */
static inline bool graph_may_use(const Block *block, uint64_t capture, bool *scan_is_due)
{
    const OpenCapture *rows = open_captures.items;
    bool is_temporary = false, open_elsewhere = false;

    if (capture && capture != CAPTURE_BROKEN && capture != block->arena->capture)
        return true;
    for (size_t i = 0; i < open_captures.count; i++) {
        if (rows[i].capture == block->arena->capture) {
            is_temporary = true;
            *scan_is_due |= rows[i].scans_on_free;
        } else if (rows[i].thread == thread_serial()) {
            return true;
        } else {
            open_elsewhere = true;
        }
    }
    return open_elsewhere && !is_temporary;
}

static __attribute__((noinline)) void log_free(const Block *block)
{
    const PoolCore *core = core_of(block->segment->account);

    history_queue_free(block_address(block));
    if (block->segment->account->paused_parent)
        return;
    history_append((Event){ACTION_FREE_REQUESTED, core->device, core->pool_id, block_address(block),
                           block->requested, arena_key(block->arena), .stack = block->stack,
                           .capture = block->arena->capture});
}

bool pool_free(Block *block, const Place *place)
{
    bool more_to_do = true, scan_is_due = false;

    runtime_lock();
    if (UNLIKELY(history.capacity))
        log_free(block);
    net_freed += block->size;
    bool needs_slow_path = block->streams || graph_may_use(block, place->capture, &scan_is_due);
    bool is_unordered = block->arena->stream->key == NO_STREAM;
    if (UNLIKELY(!is_unordered && !reuse_sort(block, this_thread, place))) {
        more_to_do = false;
    } else if (UNLIKELY(needs_slow_path || is_unordered)) {
        Deferred *deferred = is_unordered ? reuse_defer(block, this_thread) : deferred_new(block);
        if (needs_slow_path)
            deferred_push(deferred, *place);
        else
            more_to_do = deferred_let_go(deferred);
    } else {
        more_to_do = core_return(block) | scan_is_due;
    }
    runtime_unlock();
    return more_to_do;
}
