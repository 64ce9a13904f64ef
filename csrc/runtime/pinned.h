/* What a dropped pinned buffer waits for. All of it runs under the lock.
 *
 * The wait for a copy that was seen always lasts until the copy is done. Most other waits that
 * `reuse_defer` adds are guesses, and one stream behind a long job would keep every buffer. So
 * guesses last only while the pool holds hardly more than CuPy's pinned pool would.
 */
#ifndef ALLOCATOR_PINNED_H
#define ALLOCATOR_PINNED_H

#include "deferred.h"

/* Records that the thread has been served a pinned buffer. */
void pinned_record_take(Block *, Thread *);

/* Records a copy to or from the buffer on the stream. False if the host is out of memory. */
bool pinned_record_copy(const Block *, Stream *);

/* Holds the buffer for each copy that was seen, and says whether there were any. */
bool pinned_hold_for_copies(Deferred *, const Block *);

/* If a new segment for the request would take the pool too far past CuPy's, ends the guesses about
 * each buffer that CuPy's pool would have reused by now. Says whether it ended any. */
bool pinned_end_guesses(const Account *, uint64_t size);

#endif
