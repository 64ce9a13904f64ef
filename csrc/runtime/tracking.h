/* What clients report of streams and threads: which is current, which is named, and which ends.
 *
 * These are called under the lock, and may let go of it to call the driver.
 */
#ifndef ALLOCATOR_TRACKING_H
#define ALLOCATOR_TRACKING_H

#include "streams.h"

/* This is NULL until the thread has allocated or used a stream. */
extern _Thread_local Thread *this_thread;

/* This is called without the lock for each new thread, and arranges for `thread_end` to be called
 * when the thread exits. */
extern int (*on_new_thread)(void);

/* Returns the calling thread's record, or NULL if the host is out of memory. A new thread is taken
 * to have used the device's legacy stream. */
Thread *thread_get(int device);
/* Ends the calling thread. Without `may_ask`, its default streams count as busy until the device is
 * synchronised. */
void thread_end(bool may_ask);

/* The stream of a place whose handle is valid. NULL if the host is out of memory, or if the driver
 * will not tell which stream it is. */
Stream *stream_at(const Place *);

/* Makes the place's stream the calling thread's current one on its device. Fails as `stream_at`
 * does. */
Stream *stream_enter(const Place *);

/* Finds the stream for a request whose client does not report which stream is current. */
Stream *stream_visit(const Place *);

/* Marks the last work of the thread's current external streams, whose handles may not be touched
 * afterwards. Stops and returns false at one that is capturing, unless `regardless` is set. */
bool streams_leave_external(bool regardless);

/* Records that the thread has taken a stream's handle, and may queue work on it. A negative device
 * means the one that the thread used last. */
void stream_name(int device, int64_t key);

/* Tracks a stream whose destruction a client will report. NULL if the host is out of memory. */
Stream *stream_track(int device, int64_t key);

/* Ends a stream that is about to be destroyed. Returns false if that must wait for a capture. With
 * `is_entered`, the caller has done what `driver_enter` does for the stream's device. */
bool stream_end(Stream *, bool is_entered);

/* Ends every tracked or external stream that is not `attached`, since CuPy's will be made, switched
 * and destroyed unseen from now on. */
void streams_forget(void);

#endif
