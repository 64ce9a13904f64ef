/* The blocks that one graph uses. A block counts the graphs that list it, and if it is freed
 * meanwhile it is held until the last lets go.
 *
 * Only a thread that is capturing may read the graph. So a block that is freed while the capture is
 * open is listed as undecided, until a later scan has had the chance to find it.
 */
#ifndef ALLOCATOR_USES_H
#define ALLOCATOR_USES_H

#include "nodes.h"

/* A thread that goes on working beside a capture must be able to reuse its temporaries. */
#define MAX_TRANSIENT_BYTES (UINT64_C(256) << 20)

typedef enum {
    CLAIM_CERTAIN,
    CLAIM_FREED_INSIDE,  /* by a thread that takes part in the capture */
    CLAIM_FREED_OUTSIDE, /* by any other */
} Claim;

/* Blocks in the order of their listing. */
typedef struct {
    Queue blocks;
    uint64_t bytes;
} BlockQueue;

typedef struct {
    uint64_t capture;
    Epoch began_at;
    BlockQueue used, undecided;
    /* undecided blocks that were made after the capture began, and freed outside it */
    BlockQueue transient;
    BlockQueue neighbours; /* blocks that end where an array that the graph points at begins */
    BlockQueue live;       /* the blocks that were live at its close, if the scan was incomplete */
    /* uint32_t: the pools that the graph points into, and the pools of the `live` blocks */
    Vector pool_ids, live_pool_ids;
    Vector foreign; /* uint64_t: words that could be addresses, though not of the heap */
    NodeReader reader;
    bool is_open, is_scanning, is_gone;
    bool is_complete; /* every node of the finished graph has been read */
} GraphUses;

/* These take the lock themselves. */

void uses_init(GraphUses *, uint64_t capture);

/* Lists the blocks that the capture's new nodes point at, and lets go of the transient blocks that
 * were freed before the scan. With `decides`, it lets go of such undecided blocks too. Returns
 * false if the stream is not in this capture, or if the scan was put off. */
bool uses_scan(GraphUses *, intptr_t stream, bool thorough, bool decides);

/* Claims a block whose free is deferred. Returns false if the host is out of memory. */
bool uses_claim(GraphUses *, Block *, Claim);

/* Lets go of the transient blocks without a scan, rather than let a request fail. */
void uses_drop_transient(GraphUses *);

/* Lets go of the dropped blocks that are listed as neighbours, rather than let a request fail. */
void uses_drop_neighbours(GraphUses *);

/* Closes the list. Unless the last scan saw the whole graph, every block that is undecided or live
 * stays listed. Returns false if the host is out of memory. */
bool uses_close(GraphUses *, bool nothing_added_since_scan);

/* Lets go of every block, once the graph and its launches are gone. */
void uses_release(GraphUses *);

/* Frees the lists. Any block that is still listed stays held for ever. */
void uses_destroy(GraphUses *);

#endif
