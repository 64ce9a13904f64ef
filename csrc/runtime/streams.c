#include "streams.h"
#include "table.h"

#define EMPTY(kind) [kind] = {{&streams_by_kind[kind].ring, &streams_by_kind[kind].ring}, 0}

Heap heap = {.allocate = host_allocate, .deallocate = host_free, .now = HEAP_FIRST_EPOCH + 1};
Link active_streams = {&active_streams, &active_streams};
struct StreamList streams_by_kind[] = {EMPTY(KIND_ENDED), EMPTY(KIND_TRACKED), EMPTY(KIND_EXTERNAL),
                                       EMPTY(KIND_OTHER), EMPTY(KIND_SPARE)};
Thread *threads;
size_t streams_current;
Epoch last_switch;
uint64_t escapes;

/* An ended stream stays here until its handle comes back. */
static Table by_key;

/* A handle names one stream in the whole process. Any other key names one on each device. */
static uint64_t table_key(int device, int64_t key)
{
    return key > ANY_STREAM ? key : (key - ANY_STREAM - 1) * 2 * MAX_DEVICES + device - HOST;
}

static void unlist(const Stream *stream)
{
    if (table_find(&by_key, table_key(stream->device, stream->key)) == stream)
        table_remove(&by_key, table_key(stream->device, stream->key));
}

void stream_set_kind(Stream *stream, StreamKind kind)
{
    streams_by_kind[stream->kind].count -= stream->peers.next != NULL;
    ring_remove(&stream->peers);
    ring_append(&streams_by_kind[stream->kind = kind].ring, &stream->peers);
    streams_by_kind[kind].count++;
    if (kind == KIND_SPARE)
        unlist(stream);
}

Stream *stream_find(int device, int64_t key)
{
    Stream *stream = table_find(&by_key, table_key(device, key));
    return stream && stream->kind != KIND_ENDED ? stream : NULL;
}

Stream *stream_ended_with(int device, int64_t key)
{
    return table_find(&by_key, table_key(device, key));
}

static Stream *spare_stream(void)
{
    Stream *stream;

    if (streams_by_kind[KIND_SPARE].count)
        return OWNER_OF(Stream, peers, streams_by_kind[KIND_SPARE].ring.next);
    if ((stream = host_allocate(1, sizeof *stream))) {
        ring_init(&stream->routes);
        stream_set_kind(stream, KIND_SPARE);
    }
    return stream;
}

Stream *stream_get(int device, int64_t key)
{
    Stream *stream = stream_find(device, key);
    return stream ? stream : stream_begin(device, key, NULL);
}

Stream *stream_begin(int device, int64_t key, Stream *stream)
{
    if (device >= MAX_DEVICES || !(stream || (stream = spare_stream())))
        return NULL;
    unlist(stream);
    table_remove(&by_key, table_key(device, key));
    if (!table_add(&by_key, table_key(device, key), stream))
        return NULL;
    stream_set_kind(stream, key > ANY_STREAM ? KIND_EXTERNAL : KIND_OTHER);
    stream->key = key;
    stream->device = device;
    stream->done = key == NO_STREAM ? HEAP_NEVER : key == ANY_STREAM ? HEAP_FIRST_EPOCH : heap.now;
    stream->began = ++heap.now;
    stream->used_from = HEAP_NEVER;
    stream->id = stream->attached = stream->permanent = false;
    stream->knows_flags = stream->is_blocking = key <= 0;
    return stream;
}

void stream_add_users(Stream *stream, int count)
{
    streams_current -= stream->users > 0;
    stream->users += count;
    streams_current += stream->users > 0;
}

void stream_touch(Stream *stream, Thread *thread)
{
    if (stream->kind == KIND_ENDED)
        return;
    if (stream->user != thread)
        stream->shared_at = stream->touched_at;
    stream->user = thread;
    stream->used_from = MIN(stream->used_from, heap.now);
    stream->used_until = stream->touched_at = heap.now;
    if (!stream->active.next)
        stream_set_kind(stream, stream->kind);
    stream_want(stream, heap.now);
}

bool stream_busy_within(const Stream *stream, Epoch from, Epoch until)
{
    size_t low = 0, high = queue_length(&stream->marks), count = high;

    if (stream_may_have_unseen_work(stream) && stream->done < until)
        return true;
    /* No known use fell within the block's life, but a mark may show an unseen one. */
    if (from == HEAP_NEVER)
        from = stream_has_escaped(stream) ? until : from;
    else if (stream->used_from <= until && (stream->users || stream->used_until >= from))
        return true;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (QUEUE_AT(Mark, stream->marks, middle)->until < from)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && QUEUE_AT(Mark, stream->marks, low)->from <= until;
}

Current *thread_current(const Thread *thread, int device)
{
    Current *entries = thread->current.items;

    for (size_t i = 0; i < thread->current.count; i++)
        if (entries[i].device == device)
            return &entries[i];
    return NULL;
}

void thread_switch(Thread *thread)
{
    thread->named = NULL;
    thread->switched_at = last_switch = heap.now++;
}

bool thread_enter(Thread *thread, int device, Stream *stream)
{
    Current *entry = thread_current(thread, device);

    if (entry && entry->stream == stream)
        return true;
    if (!entry && (entry = vector_push(&thread->current, sizeof *entry)))
        *entry = (Current){device, NULL};
    if (!entry)
        return false;
    if (entry->stream) {
        /* An external stream that has had its last event is in use no more. */
        if (entry->stream->used_from != HEAP_NEVER)
            stream_touch(entry->stream, thread);
        stream_add_users(entry->stream, -1);
    }
    thread_switch(thread);
    if ((thread->last = entry->stream = stream)) {
        stream_add_users(stream, 1);
        stream_touch(stream, thread);
    }
    return true;
}

bool thread_used(const Thread *thread, const Stream *stream, Epoch since)
{
    const Current *entry = thread ? thread_current(thread, stream->device) : NULL;

    return thread && ((entry && entry->stream == stream) || stream->shared_at >= since ||
                      (stream->user == thread && stream->touched_at >= since));
}
