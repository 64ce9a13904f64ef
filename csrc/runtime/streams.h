/* Streams, the threads that use them, and when each stream was used.
 *
 * A `Stream` owns a cache in each pool. It outlives the CUDA stream: once that has ended and its
 * last work is done, the next stream to begin is its heir, and takes it over with every cache.
 *
 * All of it runs under the lock, and calls no driver. Neither struct is ever freed, so a stale
 * pointer to one is safe to read.
 */
#ifndef ALLOCATOR_STREAMS_H
#define ALLOCATOR_STREAMS_H

#include "driver.h"

extern Heap heap;

typedef enum {
    KIND_ENDED,
    KIND_TRACKED,  /* A client reports its destruction, so its handle is valid until then. */
    KIND_EXTERNAL, /* It may be gone at any time, so it is touched only while it is current. */
    KIND_OTHER,    /* a legacy or a per-thread stream, NO_STREAM, or ANY_STREAM */
    KIND_SPARE,
    KIND_COUNT,
} StreamKind;

/* An event that follows all work queued by `at`, which includes the uses from `from` to `until`. */
typedef struct {
    Epoch from, until, at;
    void *event;
} Mark;

typedef struct {
    Epoch first, last;
} Span;

typedef struct Stream {
    int64_t key;
    int device;
    StreamKind kind;
    size_t users; /* the threads on which it is current, plus one if it is permanent */
    Epoch done;   /* All work that was queued by then has finished. */
    Epoch wanted; /* A block needs `done` to get this far. */
    Link active;  /* in `active_streams` */
    Epoch used_from, used_until; /* the uses that have no mark yet; HEAP_NEVER if there are none */
    Queue marks, holds;
    /* holds on pinned buffers that the stream may never have touched */
    Queue guesses;
    Span copied;                 /* the `pinned` of the thread that last read its handle */
    const struct Thread *user;   /* the last thread to use it */
    Epoch touched_at, shared_at; /* the last use by `user`, and by any other thread */
    Epoch began;                 /* when its present CUDA stream was first seen */
    uint64_t escape;             /* its number among the streams whose handles were taken, or 0 */
    uint64_t id;    /* an external stream's id plus one, or 0 while a capture forbids asking */
    bool attached;  /* Another library's client tracks it, so it outlasts `uninstall()`. */
    bool permanent; /* It gets work unseen, so it is always in use. */
    bool knows_flags, is_blocking;
    Link peers, routes;
} Stream;

typedef struct {
    int device;
    Stream *stream; /* NULL between leaving one and entering the next */
} Current;

typedef struct Thread {
    Stream *last;      /* the stream on which it last allocated, or which it last made current */
    Epoch switched_at; /* when it last used any stream but `last` */
    Epoch unseen_at;   /* when it last named a stream that no fence can follow */
    Stream *named;     /* a stream whose handle it has read, and may be about to queue work on */
    Span pinned;       /* the `born` epochs of its latest run of pinned buffers */
    bool has_named;    /* It has read a stream's handle since its last pinned buffer. */
    Vector current;    /* a `Current` for each device that it has used */
    int64_t serial;    /* 0 once it has ended */
    struct Thread *next;
} Thread;

/* The streams that have unfinished work, or may have. Only a fence removes one. */
extern Link active_streams;
/* Each kind's streams are listed from the least recently used on. */
extern struct StreamList {
    Link ring;
    size_t count;
} streams_by_kind[KIND_COUNT];

extern Thread *threads;
extern size_t streams_current; /* the number of streams that have users */
extern Epoch last_switch;      /* the latest `switched_at` of any thread */

/* Returns NULL unless a stream that has not ended has the key. */
Stream *stream_find(int device, int64_t key);

static inline Stream *stream_tracked(int64_t handle)
{
    Stream *stream = stream_find(0, handle);
    return stream && stream->kind == KIND_TRACKED ? stream : NULL;
}

/* Finds the stream or makes one, which is external if the key is a handle. NULL if the host
 * is out of memory. */
Stream *stream_get(int device, int64_t key);

/* Returns the stream that last had the key, even if it has ended, or NULL. */
Stream *stream_ended_with(int device, int64_t key);

/* Makes a stream for a key that is not in use. The stream is the heir of `finished`,
 * unless that is NULL. */
Stream *stream_begin(int device, int64_t key, Stream *finished);

void stream_set_kind(Stream *, StreamKind);
void stream_add_users(Stream *, int count);

/* Records that work may be queued on the stream now. The thread may be NULL. */
void stream_touch(Stream *, Thread *);

/* Says whether work that was queued between the two epochs may be unfinished. */
bool stream_busy_within(const Stream *, Epoch from, Epoch until);

/* Work may reach a stream unseen through a handle that the program has kept, and the legacy stream
 * needs no handle. Such a stream has "escaped", and a fence can find that work while the stream has
 * no mark. Only this many of the latest handles are watched. */
enum { ESCAPES_WATCHED = 16 };
extern uint64_t escapes;

static inline bool stream_has_escaped(const Stream *stream)
{
    return !stream->key || (stream->escape && escapes - stream->escape < ESCAPES_WATCHED);
}

static inline bool stream_may_have_unseen_work(const Stream *stream)
{
    return stream_has_escaped(stream) && !queue_length(&stream->marks);
}

static inline bool stream_holds_blocks(const Stream *stream)
{
    return queue_length(&stream->holds) || queue_length(&stream->guesses);
}

/* Makes fences follow the stream until the work that it had by the epoch is done. */
static inline void stream_want(Stream *stream, Epoch epoch)
{
    stream->wanted = MAX(stream->wanted, epoch);
    if (UNLIKELY(!stream->active.next) && epoch > stream->done)
        ring_append(&active_streams, &stream->active);
}

/* Says whether the key is sure to mean the same stream still, with no need to ask the driver. */
static inline bool stream_keeps_identity(const Stream *stream)
{
    return stream->kind == KIND_TRACKED || stream->kind == KIND_OTHER;
}

/* An active stream counts as used even if it has only had an inherited block freed, since another
 * thread's fence may be asking it. */
static inline bool stream_was_used(const Stream *stream)
{
    return stream->touched_at >= stream->began || stream->active.next;
}

static inline bool stream_has_cache(const Stream *stream)
{
    return stream->routes.next != &stream->routes;
}

static inline bool stream_is_finished(const Stream *stream)
{
    return stream->kind == KIND_ENDED && stream->done == HEAP_NEVER && !stream->users;
}

/* The latest epoch that `done` will reach with no further event. */
static inline Epoch stream_marked(const Stream *stream)
{
    size_t count = queue_length(&stream->marks);
    return count ? QUEUE_AT(Mark, stream->marks, count - 1)->at : stream->done;
}

/* The thread's entry for the device, or NULL. */
Current *thread_current(const Thread *, int device);

/* Makes the stream, which may be NULL, current on the device. False if the host is out of
 * memory. */
bool thread_enter(Thread *, int device, Stream *);

/* Records a use of another stream than the thread's last. Arrays that are live now have crossed. */
void thread_switch(Thread *);

/* Says whether the thread, which may be NULL, may have used the stream since the epoch. */
bool thread_used(const Thread *, const Stream *, Epoch since);

#endif
