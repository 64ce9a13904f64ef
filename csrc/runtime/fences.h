/* Learning how far streams have got. A fence asks each stream that may have unfinished work, and
 * leaves a mark on a busy one for later fences to read. It waits for no work, and makes no stream
 * wait for another.
 *
 * These are called under the lock, and let go of it around each driver call.
 */
#ifndef ALLOCATOR_FENCES_H
#define ALLOCATOR_FENCES_H

#include "streams.h"

typedef enum {
    ASK_MARK,    /* Leave a mark on `own`, without asking whether it is idle. */
    ASK_LAST,    /* Ask `own`, which will get no more work from this thread. */
    ASK_ENDED,   /* Ask the ended streams that an heir may be waiting for. */
    ASK_HOLDING, /* Ask the streams that hold a deferred block. */
    ASK_OTHERS,  /* Ask all active streams, but `own` only if it holds a deferred block. */
    ASK_ALL,     /* Ask the legacy and recently used streams too, to learn if the device is idle. */
    ASK_NONE,    /* Read the marks, and ask no stream. */
} FenceScope;

/* What a fence has found on its own device, besides idle streams */
enum { FOUND_BUSY = 1, FOUND_OWN_BUSY = 2, FOUND_CAPTURE = 4 };

typedef struct {
    FenceScope scope;
    int device;
    Stream *own;     /* a stream whose handle the caller knows to be valid, or NULL */
    bool is_current; /* The caller knows that `device` is current. */
    bool is_relaxed; /* The caller has relaxed the thread's capture mode. */
    unsigned found;
    int error; /* the driver's status. A stream that failed to answer counts as busy. */
    DriverState state;
} Fence;

void fence_run(Fence *);

/* Says whether any stream of the current device that is in use, or was lately, is capturing. */
bool fence_finds_capture(int device);

/* Adds to the device's count of bans. While it is above 0 a capture is about to begin, so no stream
 * of the device is asked. */
void fence_ban(int device, int count);

/* Records that the device has finished all work queued by the epoch, on streams seen or unseen. */
void fence_note_sync(int device, Epoch);
extern Epoch synced_epochs[MAX_DEVICES];

/* Drops the holds whose work is done. An ended stream with no work left counts as finished. */
void stream_catch_up(Stream *);

#endif
