/* Reading the words in a graph's nodes that may be pointers. It calls the driver, so none of it
 * may run under the lock. */
#ifndef ALLOCATOR_NODES_H
#define ALLOCATOR_NODES_H

#include "driver.h"

enum { LAYOUT_BUCKETS = 64 };

/* A reader follows one growing graph. It starts zeroed, except for `found` and `context`. */
typedef struct {
    /* With `are_ends`, each address is one less than a word that may point just past an array. */
    void (*found)(const uint64_t *ascending, size_t count, bool are_ends, void *context);
    void *context;
    bool missed_some; /* a node was of an unknown kind, or the driver would not tell */
    bool out_of_memory;
    size_t nodes_read;
    void *last_node;
    Vector words, ends;
    /* Kernels' parameter sizes are not kept between graphs, since an unloaded kernel's handle may
     * be given to another. */
    struct Layout **layouts;
} NodeReader;

/* Reads the nodes that are new since the last call. The driver can only list all nodes, so unless
 * `thorough` is set, it reads nothing and returns false until enough are new to be worth that. */
bool nodes_read(NodeReader *, void *graph, bool thorough);

/* Frees the reader's caches. The reader can still be used. */
void nodes_forget(NodeReader *);

#endif
