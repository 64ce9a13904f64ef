/* Which captures are open, and which graphs are gone. */
#ifndef ALLOCATOR_CAPTURES_H
#define ALLOCATOR_CAPTURES_H

#include "driver.h"
#include "history.h"

/* One row for each thread on which a capture is open. */
typedef struct {
    int64_t thread;
    uint64_t capture;
    int device;
    bool scans_on_free; /* Even freeing one of the capture's own temporaries asks for a scan. */
} OpenCapture;

extern Vector open_captures;

/* These run under the lock. `capture_open` returns false if the host is out of memory. */
bool capture_open(Place, Stack *);
void capture_close(Place, Stack *);
void capture_scan_on_free(uint64_t capture);

/* The payload of a CUDA user object. */
typedef struct GraphToken {
    uint64_t capture;
    struct GraphToken *next;
} GraphToken;

/* The user object's destructor. It runs on a driver thread, perhaps after Python has gone, so it
 * takes no lock and only queues the token. */
void graph_gone(void *token);

/* Returns the tokens that `graph_gone` has queued, which the caller must free. */
GraphToken *graphs_take_gone(void);

#endif
