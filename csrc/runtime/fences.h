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
    ASK_MARK,    /* It only leaves a mark on `own`. */
    ASK_LAST,    /* `own`, which will get no more work from this thread */
    ASK_ENDED,   /* those that an heir may be waiting for */
    ASK_HOLDING, /* those that hold a deferred block */
    ASK_OTHERS,  /* all but `own` */
    ASK_ALL,     /* and the device's legacy and recently used streams, to learn if it is idle */
    ASK_NONE,    /* It only reads the marks. */
} FenceScope;

/* What a fence has found on its own device, besides idle streams */
enum { FOUND_BUSY = 1, FOUND_OWN_BUSY = 2, FOUND_CAPTURE = 4 };

typedef struct {
    FenceScope scope;
    int device;
    Stream *own;     /* one whose handle the caller knows to be valid, or NULL */
    bool is_current; /* the device, for certain */
    bool is_relaxed; /* The caller has relaxed the thread's capture mode. */
    unsigned found;
    int error; /* the driver's status. A stream that failed to answer counts as busy. */
    DriverState state;
} Fence;

void fence_run(Fence *);

/* Says whether any stream of the current device that is in use, or was lately, is capturing. */
bool fence_finds_capture(int device);

/* No stream of the device is asked while the count is above 0, as a capture is about to begin. */
void fence_ban(int device, int count);

/* The device has finished all work that was queued by this epoch, on streams seen or unseen. */
void fence_note_sync(int device, Epoch);
extern Epoch synced_epochs[MAX_DEVICES];

/* Drops the stream's finished marks and holds. */
void stream_catch_up(Stream *);

#endif
