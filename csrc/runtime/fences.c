#include "fences.h"
#include "captures.h"
#include "deferred.h"

enum { NOT_READY = 600, INVALID_HANDLE = 400, DISABLE_TIMING = 2, NON_BLOCKING = 1 };
/* With this many marks, a stream moves its newest rather than add one, so a host that runs far
 * ahead costs nothing more. */
enum { MAX_MARKS = 16 };
/* A fence stops after this many busy streams, and the next one goes on from there. */
enum { MAX_BUSY = 64 };
/* A program may have kept a stream's handle, so this many recent streams are asked even though they
 * look unused. */
enum { RECENT_STREAMS = 16 };
/* Asking whether a stream is capturing is far cheaper, so that search covers more recent
 * streams. */
enum { MOST_SEARCHED = 512 };

Epoch synced_epochs[MAX_DEVICES];
static Vector spare_events[MAX_DEVICES];
static int bans[MAX_DEVICES];
/* The one thread that may touch handles, read marks and remove active streams */
static int64_t fencer;
static Epoch last_asked; /* when a stream with known work was last asked */

/* Waits to become the `fencer`. Returns false if other threads will never run, or if the caller has
 * interrupted its own fence, which only a simulated driver allows. */
static bool take_turn(void)
{
    while (fencer)
        if (fencer == thread_serial() || !UNLOCKED(runtime_yield()))
            return false;
    fencer = thread_serial();
    return true;
}

static void recycle(const Stream *stream, void *event)
{
    void **slot = event ? vector_push(&spare_events[stream->device], sizeof *slot) : NULL;

    if (slot)
        *slot = event;
}

void stream_catch_up(Stream *stream)
{
    if (stream->kind == KIND_ENDED && !queue_length(&stream->marks) &&
        stream->used_from == HEAP_NEVER)
        stream->done = HEAP_NEVER;
    deferred_catch_up(stream);
}

static void advance(Stream *stream, Epoch epoch)
{
    stream->done = MAX(stream->done, epoch);
    while (queue_length(&stream->marks) && QUEUE_AT(Mark, stream->marks, 0)->at <= epoch) {
        recycle(stream, QUEUE_AT(Mark, stream->marks, 0)->event);
        queue_pop(&stream->marks, sizeof(Mark));
    }
}

/* Records that the stream's uses up to the epoch have a mark, or are finished. */
static void cover_uses(Stream *stream, Epoch epoch, bool is_last)
{
    bool is_named = stream->user && stream->user->named == stream;
    bool goes_on = stream->users > is_last || stream->used_until > epoch || is_named;

    if (stream->used_from != HEAP_NEVER)
        stream->used_from = goes_on && stream->kind != KIND_ENDED ? epoch + 1 : HEAP_NEVER;
}

static bool has_unmarked_work(const Stream *stream)
{
    return stream->used_from != HEAP_NEVER || stream->wanted > stream_marked(stream);
}

/* Unseen work holds back only blocks whose own streams have been asked since. */
static bool is_due(const Stream *stream)
{
    return has_unmarked_work(stream) ||
           (stream_may_have_unseen_work(stream) && stream->done < last_asked);
}

static bool can_name(const Fence *fence, const Stream *stream)
{
    if (stream->kind == KIND_OTHER)
        return !stream->key || stream->key == -thread_serial();
    if (stream->kind != KIND_EXTERNAL)
        return stream->kind == KIND_TRACKED;
    return stream == fence->own || stream->users;
}

/* Any stream may join an open capture at any moment, unless it is in the caller's hands. */
static bool is_banned(const Fence *fence, const Stream *stream)
{
    const OpenCapture *rows = open_captures.items;
    bool in_hand = fence->scope <= ASK_LAST && stream->key;

    for (size_t i = 0; i < open_captures.count && !in_hand; i++)
        if (rows[i].device == stream->device)
            return true;
    return bans[stream->device];
}

static bool succeeded(Fence *fence, int status)
{
    if (status && status != NOT_READY && !fence->error)
        fence->error = status;
    return !status;
}

/* Relaxes the capture mode, or asking would break another thread's capture. This is done lazily,
 * since many fences have nothing to ask. */
static bool relax(Fence *fence)
{
    return fence->is_relaxed || fence->state.relaxed ||
           succeeded(fence, UNLOCKED(driver_enter(-1, &fence->state)));
}

static bool is_blocking(Stream *stream)
{
    unsigned flags;

    if (!stream->knows_flags && !UNLOCKED(driver.stream_flags(stream->key, &flags))) {
        stream->knows_flags = true;
        stream->is_blocking = !(flags & NON_BLOCKING);
    }
    return stream->is_blocking;
}

/* Returns the stream on which to mark the legacy stream's work, or NULL if none will do. An event
 * on the legacy stream makes every blocking stream wait for every other, but one on a blocking
 * stream follows the legacy stream's work too. */
static Stream *stand_in_for(const Fence *fence, Stream *legacy)
{
    Stream *found = legacy;

    for (Link *link = active_streams.prev; link != &active_streams; link = link->prev) {
        Stream *stream = OWNER_OF(Stream, active, link);
        bool is_unasked = stream == fence->own || stream->key < 0;
        if (stream == legacy || stream->device != legacy->device ||
            !(queue_length(&stream->marks) || is_unasked))
            continue;
        if (can_name(fence, stream) && is_blocking(stream))
            return stream;
        found = stream->is_blocking ? NULL : found;
    }
    return found;
}

/* Says whether a deferred block waits for the newest mark. Moving that mark again and again would
 * keep the block waiting for ever. */
static bool newest_mark_holds(const Stream *stream)
{
    size_t holds = queue_length(&stream->holds), marks = queue_length(&stream->marks);

    return holds && QUEUE_AT(Hold, stream->holds, holds - 1)->until >
                        QUEUE_AT(Mark, stream->marks, marks - 2)->at;
}

static bool add_mark(Fence *fence, Stream *stream, Epoch epoch)
{
    const Stream *target = stream->key ? stream : stand_in_for(fence, stream);
    Vector *spares = &spare_events[stream->device];
    size_t count = queue_length(&stream->marks);
    void *event = NULL;

    if (!target)
        return false;
    if (stream->key)
        is_blocking(stream); /* This may be the last chance to ask. */
    if (spares->count)
        event = ((void **)spares->items)[--spares->count];
    else if (!succeeded(fence, UNLOCKED(driver.create_event(&event, DISABLE_TIMING))))
        return false;
    /* A stream of another context refuses our events, and can only be found idle. */
    int status = UNLOCKED(driver.record_event(event, handle_of(target->key)));
    succeeded(fence, status == INVALID_HANDLE ? 0 : status);

    Mark mark = {MIN(stream->used_from, epoch + 1), stream->used_until, epoch, event}, *slot = NULL;
    if (stream_may_have_unseen_work(stream))
        mark = (Mark){stream->done + 1, epoch, epoch, event};
    if (stream->users)
        mark.until = stream->used_until = MAX(mark.until, epoch);
    if (count) /* Marks are searched by `until`, so it must never decrease. */
        mark.until = MAX(mark.until, QUEUE_AT(Mark, stream->marks, count - 1)->until);
    if (!status && count >= MAX_MARKS && !newest_mark_holds(stream)) {
        slot = QUEUE_AT(Mark, stream->marks, count - 1);
        recycle(stream, slot->event);
        mark.from = slot->from;
    } else if (status || !(slot = vector_push(&stream->marks.all, sizeof *slot))) {
        recycle(stream, event);
        return false;
    }
    *slot = mark;
    return true;
}

static bool read_marks(Fence *fence, Stream *stream)
{
    while (queue_length(&stream->marks)) {
        Mark mark = *QUEUE_AT(Mark, stream->marks, 0);
        if (!relax(fence) || !succeeded(fence, UNLOCKED(driver.query_event(mark.event))))
            return false;
        advance(stream, mark.at);
    }
    return true;
}

/* Returns the FOUND_ flags. Another thread's default stream is idle if the legacy stream is. */
static unsigned ask(Fence *fence, Stream *stream)
{
    bool by_name = can_name(fence, stream), is_last = fence->scope == ASK_LAST, is_covered = true;
    int64_t key = by_name ? stream->key : 0;
    Epoch epoch = heap.now++;
    unsigned found = 0;

    if (has_unmarked_work(stream))
        last_asked = epoch;
    if (UNLOCKED(driver_is_capturing(key))) {
        read_marks(fence, stream);
        return FOUND_CAPTURE;
    }
    /* An unfinished mark shows that the stream is busy, with no need to ask. */
    if (read_marks(fence, stream) && fence->scope != ASK_MARK &&
        succeeded(fence, UNLOCKED(driver.query_stream(handle_of(key))))) {
        advance(stream, epoch);
    } else {
        is_covered = by_name &&
                     (has_unmarked_work(stream) || stream_may_have_unseen_work(stream)) &&
                     add_mark(fence, stream, epoch);
        found = FOUND_BUSY;
    }
    if (is_covered)
        cover_uses(stream, epoch, is_last);
    return found;
}

static unsigned ask_on_its_device(Fence *fence, Stream *stream)
{
    DriverState state = {0};
    unsigned found = FOUND_BUSY;

    if (!relax(fence))
        return found;
    if (fence->is_current && stream->device == fence->device)
        return ask(fence, stream);
    if (!stream->key && !UNLOCKED(driver_has_context(stream->device))) {
        advance(stream, heap.now); /* Asking would make a context. */
        cover_uses(stream, heap.now++, false);
        return 0;
    }
    if (succeeded(fence, UNLOCKED(driver_enter(stream->device, &state))))
        found = ask(fence, stream);
    succeeded(fence, UNLOCKED(driver_leave(&state)));
    return found;
}

/* Asks the stream if it is due, or else reads its marks. Returns whether it may be busy. */
static bool visit(Fence *fence, Stream *stream, bool insist)
{
    bool can_ask = can_name(fence, stream) || (stream->kind == KIND_OTHER && stream->key < 0);
    unsigned found = 0;

    if (can_ask && fence->scope != ASK_NONE && (insist || is_due(stream))) {
        if (!is_banned(fence, stream))
            found = ask_on_its_device(fence, stream);
        else
            found = FOUND_CAPTURE | (read_marks(fence, stream) ? 0 : FOUND_BUSY);
    } else if (!read_marks(fence, stream)) {
        found = FOUND_BUSY;
    }
    stream_catch_up(stream);
    if (!queue_length(&stream->marks) && !stream_holds_blocks(stream) &&
        stream->used_from == HEAP_NEVER && !(can_ask && is_due(stream)) &&
        !stream_has_escaped(stream))
        ring_remove(&stream->active);

    /* A busy blocking stream makes the legacy stream look busy too. */
    bool is_own = stream == fence->own || (!stream->key && fence->own && fence->own->is_blocking);
    if (stream->device == fence->device)
        fence->found |= is_own && found == FOUND_BUSY ? FOUND_OWN_BUSY : found;
    return found;
}

static bool is_in_scope(const Fence *fence, const Stream *stream)
{
    if (fence->scope == ASK_ENDED)
        return stream->kind == KIND_ENDED &&
               (stream_has_cache(stream) || streams_by_kind[KIND_ENDED].count > RECENT_STREAMS);
    if (fence->scope == ASK_HOLDING || (fence->scope == ASK_OTHERS && stream == fence->own))
        return stream_holds_blocks(stream);
    return true;
}

/* Other threads only append to the ring meanwhile, so the walk ends at what is last now. */
static void visit_active(Fence *fence, bool escaped)
{
    Link *last = active_streams.prev, *link = active_streams.next;

    for (int busy = 0; link != &active_streams;) {
        Stream *stream = OWNER_OF(Stream, active, link);
        link = link == last ? &active_streams : link->next;
        if (stream_has_escaped(stream) != escaped || !is_in_scope(fence, stream))
            continue;
        bool insist = fence->scope == ASK_ALL && stream->device == fence->device &&
                      (escaped || stream == fence->own);
        if (visit(fence, stream, insist) && ++busy == MAX_BUSY) {
            ring_turn_to(&active_streams, link);
            fence->found |= FOUND_BUSY;
            return;
        }
    }
}

static void activate(Stream *stream)
{
    if (stream && !stream->active.next)
        ring_append(&active_streams, &stream->active);
}

static void activate_recent(int device, int count, bool to_be_asked)
{
    const Link *ring = &streams_by_kind[KIND_TRACKED].ring, *link = ring->prev;

    for (; count && link != ring; count--, link = link->prev) {
        Stream *stream = OWNER_OF(Stream, peers, link);
        if (stream->device != device || stream->touched_at < stream->began || stream->active.next)
            continue;
        if (to_be_asked)
            stream_want(stream, heap.now);
        activate(stream);
    }
    activate(stream_get(device, 0));
}

void fence_run(Fence *fence)
{
    if (!take_turn()) {
        fence->found = FOUND_CAPTURE;
        return;
    }
    if (fence->scope == ASK_ALL)
        activate_recent(fence->device, RECENT_STREAMS, true);
    if (fence->scope == ASK_ALL && fence->own)
        stream_want(fence->own, heap.now); /* The caller may go on to wait for it. */
    if (fence->scope <= ASK_LAST) {
        activate(fence->own);
        visit(fence, fence->own, true);
    } else {
        visit_active(fence, false);
        /* Whether an escaped stream is due depends on what the others have shown. */
        visit_active(fence, true);
    }
    succeeded(fence, UNLOCKED(driver_leave(&fence->state)));
    fencer = 0;
}

bool fence_finds_capture(int device)
{
    bool found = !take_turn();

    if (found)
        return true;
    /* The ring of tracked streams may change whenever the lock is let go. */
    activate_recent(device, MOST_SEARCHED, false);
    for (Link *link = active_streams.next; link != &active_streams && !found; link = link->next) {
        const Stream *stream = OWNER_OF(Stream, active, link);
        int64_t key = stream->key;
        if (stream->device == device && can_name(&(Fence){0}, stream))
            found = UNLOCKED(driver_is_capturing(key));
    }
    fencer = 0;
    return found;
}

void fence_ban(int device, int count)
{
    bans[device] += count;
    if (count > 0 && take_turn()) /* Taking the turn waits for a fence that is under way. */
        fencer = 0;
}

void fence_note_sync(int device, Epoch epoch)
{
    if (!take_turn())
        return;
    synced_epochs[device] = MAX(synced_epochs[device], epoch);
    for (Link *link = active_streams.next; link != &active_streams; link = link->next) {
        Stream *stream = OWNER_OF(Stream, active, link);
        if (stream->device == device && stream->used_from <= epoch)
            cover_uses(stream, epoch, false);
        if (stream->device == device) {
            advance(stream, epoch);
            stream_catch_up(stream);
        }
    }
    fencer = 0;
}
