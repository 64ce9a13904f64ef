/* A pool's routes: the arena that serves each stream, and each capture on it. All of it runs under
 * the lock. */
#ifndef ALLOCATOR_ROUTES_H
#define ALLOCATOR_ROUTES_H

#include "core.h"

typedef struct Route {
    Stream *stream;
    uint64_t capture;
    int device;
    Arena *arena;
    Arena *after_graphs; /* what the stream's graphs left behind, or NULL */
    struct Route *next;
    struct Routes *routes;
    Link of_stream;
} Route;

/* A hash table of routes, which starts zeroed. */
typedef struct Routes {
    Route **buckets;
    size_t bucket_count, count;
    bool share_streams;
    Account *open[MAX_DEVICES - HOST]; /* See `routes_account`. */
} Routes;

/* Returns the slot for the device's account. While that is NULL, every request takes the slow
 * path. */
static inline Account **routes_account(Routes *routes, int device)
{
    return &routes->open[device - HOST];
}

/* The link to a route, or the empty link at the end of its bucket. There must be buckets. */
static inline Route **routes_link(const Routes *routes, const Stream *stream, int device,
                                  uint64_t capture)
{
    uint64_t hash = ((uintptr_t)stream + capture) * UINT64_C(0x9e3779b97f4a7c15);
    Route **link = &routes->buckets[(hash >> 32) & (routes->bucket_count - 1)];

    while (*link && UNLIKELY((*link)->stream != stream || (*link)->capture != capture ||
                             (*link)->device != device))
        link = &(*link)->next;
    return link;
}

static inline Route *routes_find(const Routes *routes, const Stream *stream, const Place *place)
{
    return LIKELY(routes->count) ? *routes_link(routes, stream, place->device, place->capture)
                                 : NULL;
}

/* Returns the stream's route in the account, creating it if need be, or NULL if the host is out of
 * memory. For a capture, `arena` is the graph's. Otherwise it is NULL, and a new arena is made. */
Route *routes_get(Routes *, Account *, Stream *, Arena *arena);

/* Removes the route to the arena. If that is NULL, removes all routes into the account, and if both
 * are NULL, every route. */
void routes_remove(Routes *, const Account *, const Arena *);

/* Says whether the stream has no live or deferred block and, with `of_crossed`, no crossed one. */
bool routes_are_clear(const Stream *, bool of_crossed);

/* Removes the stream's routes, and leaves its caches to nobody. False if the host is out of memory.
 */
bool routes_disown(Stream *);

#endif
