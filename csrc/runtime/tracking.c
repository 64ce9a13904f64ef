#include "tracking.h"
#include "fences.h"
#include "routes.h"

/* Past these counts, the oldest streams give up their caches. External streams need a limit because
 * no library says when one is gone. */
enum { MAX_ENDED = 256, MAX_EXTERNAL = 1024 };
enum { HEIRS_CONSIDERED = 32 };

_Thread_local Thread *this_thread;
int (*on_new_thread)(void);

static Stream *oldest(StreamKind kind)
{
    return OWNER_OF(Stream, peers, streams_by_kind[kind].ring.next);
}

/* Work that has no mark by now stays unfinished until the device is synchronised. */
static void mark_ended(Stream *stream)
{
    stream_add_users(stream, -stream->permanent);
    stream->escape = stream->permanent = false;
    stream_set_kind(stream, KIND_ENDED);
    stream_catch_up(stream);
    if (!stream_has_cache(stream) && stream_is_finished(stream) && !stream->active.next)
        stream_set_kind(stream, KIND_SPARE);
    if (streams_by_kind[KIND_ENDED].count > MAX_ENDED) {
        stream = oldest(KIND_ENDED);
        bool is_spent = stream_is_finished(stream) && routes_disown(stream) && !stream->active.next;
        stream_set_kind(stream, is_spent ? KIND_SPARE : KIND_ENDED);
    }
}

/* CuPy's pool finds a stream's cache by its handle, or by an address that threads reuse. */
static bool is_same_to_cupy(const Stream *stream, int64_t key)
{
    return stream && (stream->key == key || (stream->key < 0 && key < 0));
}

static bool can_bequeath(const Stream *stream, int device)
{
    return stream && stream_is_finished(stream) && stream->device == device;
}

/* Picks the finished stream whose caches a new one inherits, or NULL. Crossed blocks are reused
 * only as CuPy's pool would, so they pass only to a stream that CuPy takes for the same one. Among
 * such streams, one whose arrays are all gone has the most to leave. */
static Stream *predecessor(int device, int64_t key)
{
    Stream *stream = stream_ended_with(device, key), *same = NULL, *clear = NULL;
    const Link *ring = &streams_by_kind[KIND_ENDED].ring, *link = ring->prev;

    if (can_bequeath(stream, device))
        return stream;
    for (int i = 0; i < HEIRS_CONSIDERED && link != ring; link = link->prev) {
        if (!can_bequeath(stream = OWNER_OF(Stream, peers, link), device))
            continue;
        i++;
        if (is_same_to_cupy(stream, key) && routes_are_clear(stream, false))
            return stream;
        same = same || !is_same_to_cupy(stream, key) ? same : stream;
        clear = clear || !routes_are_clear(stream, true) ? clear : stream;
    }
    return same ? same : clear;
}

static Stream *begin(int device, int64_t key)
{
    if (streams_by_kind[KIND_ENDED].count && !is_same_to_cupy(predecessor(device, key), key) &&
        driver.query_event)
        fence_run(&(Fence){.scope = ASK_ENDED, .device = device});
    if (streams_by_kind[KIND_EXTERNAL].count >= MAX_EXTERNAL) {
        Stream *old = oldest(KIND_EXTERNAL);
        if (!old->users && routes_disown(old))
            mark_ended(old);
        else
            stream_set_kind(old, KIND_EXTERNAL);
    }
    Stream *stream = stream_find(device, key); /* Another thread may have got there first. */
    return stream ? stream : stream_begin(device, key, predecessor(device, key));
}

Stream *stream_at(const Place *place)
{
    Stream *stream = stream_find(place->device, place->stream);
    uint64_t id = -1;

    if (place->stream <= ANY_STREAM && place->stream >= 0)
        return stream ? stream : stream_get(place->device, place->stream);
    if (stream && stream->kind != KIND_EXTERNAL)
        return stream;
    /* Asking a capturing stream for its id would break the capture. */
    if (place->stream > 0 && !place->capture && UNLOCKED(driver.stream_id(place->stream, &id)))
        return NULL;
    stream = stream_find(place->device, place->stream);
    if (stream && stream->id && id + 1 && stream->id != id + 1) {
        mark_ended(stream);
        stream = NULL;
    }
    if ((stream || (stream = begin(place->device, place->stream))) && id + 1)
        stream->id = id + 1;
    return stream;
}

Stream *stream_track(int device, int64_t key)
{
    Stream *stream = stream_find(device, key);

    if (stream && stream->kind == KIND_TRACKED)
        return stream;
    if (stream)
        mark_ended(stream);
    if ((stream = begin(device, key)))
        stream_set_kind(stream, KIND_TRACKED);
    return stream;
}

bool stream_end(Stream *stream, bool is_entered)
{
    Fence fence = {ASK_LAST, stream->device, stream, .is_current = is_entered,
                   .is_relaxed = is_entered};

    if (stream_was_used(stream)) {
        stream_touch(stream, NULL);
        stream_add_users(stream, -stream->permanent);
        stream->permanent = false;
        fence_run(&fence);
    }
    if (fence.found & FOUND_CAPTURE)
        return false;
    mark_ended(stream);
    return true;
}

Thread *thread_get(int device)
{
    if (LIKELY(this_thread))
        return this_thread;

    Stream *legacy = stream_get(device, 0);
    Thread *thread = threads;
    while (thread && thread->serial)
        thread = thread->next;
    if (!thread && (thread = host_allocate(1, sizeof *thread))) {
        thread->next = threads;
        threads = thread;
    }
    if (!thread)
        return NULL;
    thread->serial = thread_serial();
    if (legacy) /* The thread may have used it before being seen. */
        stream_touch(legacy, thread);
    thread_switch(this_thread = thread);
    UNLOCKED(on_new_thread());
    return thread;
}

static void leave_all(Thread *thread)
{
    for (size_t i = 0; i < thread->current.count; i++)
        thread_enter(thread, ((Current *)thread->current.items)[i].device, NULL);
    thread->current.count = 0;
    thread->last = thread->named = NULL;
}

void thread_end(bool may_ask)
{
    Thread *thread = this_thread;

    if (!thread)
        return;
    leave_all(thread);
    for (int device = 0; device < MAX_DEVICES; device++) {
        Stream *own = stream_find(device, -thread->serial);
        if (own && !(may_ask && stream_end(own, false))) {
            stream_touch(own, NULL);
            mark_ended(own);
        }
    }
    thread_switch(thread);
    thread->serial = 0;
    this_thread = NULL;
}

Stream *stream_enter(const Place *place)
{
    Thread *thread = thread_get(place->device);
    Stream *stream = thread ? stream_at(place) : NULL;

    if (!stream || !thread_enter(thread, place->device, stream))
        return NULL;
    if (thread->last != stream)
        thread_switch(thread);
    return thread->last = stream;
}

Stream *stream_visit(const Place *place)
{
    Thread *thread = thread_get(MAX(place->device, 0));
    Stream *stream = thread ? stream_at(place) : NULL;

    if (stream && stream != thread->last && place->stream != NO_STREAM) {
        thread_switch(thread);
        thread->last = stream;
        if (stream->kind != KIND_EXTERNAL)
            stream_touch(stream, thread);
    }
    return stream;
}

bool streams_leave_external(bool regardless)
{
    Thread *thread = this_thread;

    for (size_t i = 0; thread && i < thread->current.count; i++) {
        Current entry = ((Current *)thread->current.items)[i];
        if (!entry.stream || entry.stream->kind != KIND_EXTERNAL)
            continue;
        Fence fence = {.scope = ASK_LAST, .device = entry.stream->device, .own = entry.stream};
        stream_touch(entry.stream, thread);
        thread->named = NULL;
        fence_run(&fence);
        if (fence.found & FOUND_CAPTURE && !regardless)
            return false;
        thread_enter(thread, entry.device, NULL);
    }
    return true;
}

/* A copy by raw pointer shows only in a read of its stream's handle. */
static void note_raw_copy(Stream *stream, Thread *thread)
{
    stream->copied = thread->pinned;
    thread->has_named = true;
}

void stream_name(int device, int64_t key)
{
    const Stream *last = this_thread ? this_thread->last : NULL;

    if (device < 0)
        device = last ? last->device : 0;
    if (last && last->key == key && last->device == device && last->users) {
        note_raw_copy(this_thread->last, this_thread);
        return;
    }
    Stream *stream = key > 0 ? stream_find(device, key) : stream_at(&(Place){device, key, 0});
    Thread *thread = thread_get(stream ? stream->device : device);
    if (!thread)
        return;
    if (stream && (stream->kind != KIND_EXTERNAL || stream->users))
        stream_touch(stream, thread);
    else
        thread->unseen_at = heap.now;
    thread_switch(thread);
    thread->named = stream;
    if (stream)
        note_raw_copy(stream, thread);
    if (stream && stream->kind == KIND_TRACKED && !stream_has_escaped(stream))
        stream->escape = ++escapes;
}

void streams_forget(void)
{
    for (Thread *thread = threads; thread; thread = thread->next)
        leave_all(thread);
    for (StreamKind kind = KIND_TRACKED; kind <= KIND_EXTERNAL; kind++) {
        for (size_t left = streams_by_kind[kind].count; left; left--) {
            Stream *stream = oldest(kind);
            stream_set_kind(stream, kind);
            if (!stream->attached) {
                stream->used_from = HEAP_NEVER;
                mark_ended(stream);
            }
        }
    }
}
