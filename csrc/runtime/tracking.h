/* What clients report of streams and threads: which is current, which is named, and which ends.
 *
 * These are called under the lock, and may let go of it to call the driver.
 */
#ifndef ALLOCATOR_TRACKING_H
#define ALLOCATOR_TRACKING_H

#include "streams.h"

/* It is NULL until the thread has allocated or used a stream. */
extern _Thread_local Thread *this_thread;

/* It is called without the lock, and arranges for `thread_end` to be. */
extern int (*on_new_thread)(void);

/* The calling thread's, which works on this device. NULL if the host is out of memory. */
Thread *thread_get(int device);
/* Without `may_ask`, its default streams count as busy until the device is synchronised. */
void thread_end(bool may_ask);

/* The stream of a place whose handle is valid. NULL if the host is out of memory, or if the driver
 * will not tell which stream it is. */
Stream *stream_at(const Place *);

/* Makes the place's stream the calling thread's current one on its device. NULL as above. */
Stream *stream_enter(const Place *);

/* Finds the stream for a request whose client does not report which stream is current. */
Stream *stream_visit(const Place *);

/* Marks the last work of the thread's current external streams, whose handles may not be touched
 * afterwards. False if one of them is capturing, unless `regardless`. */
bool streams_leave_external(bool regardless);

/* The thread has taken the handle of a stream, and may queue work on it. A negative device is
 * the one that the thread used last. */
void stream_name(int device, int64_t key);

/* From now on its destruction is reported. NULL if the host is out of memory. */
Stream *stream_track(int device, int64_t key);

/* It is about to be destroyed. False if that must wait, as it is capturing. With `is_entered`, the
 * caller has done what `driver_enter` does for its device. */
bool stream_end(Stream *, bool is_entered);

/* CuPy's streams are made, switched and destroyed unseen from now on. */
void streams_forget(void);

#endif
