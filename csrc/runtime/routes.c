#include "routes.h"

static Route **link_of(const Routes *routes, const Route *route)
{
    return routes_link(routes, route->stream, route->device, route->capture);
}

static bool double_buckets(Routes *routes)
{
    size_t count = routes->bucket_count;
    Route **old = routes->buckets, **buckets = host_allocate(MAX(2 * count, 16), sizeof *buckets);

    if (!buckets)
        return false;
    routes->buckets = buckets;
    routes->bucket_count = MAX(2 * count, 16);
    for (size_t i = 0; i < count; i++) {
        for (Route *route; (route = old[i]); route->next = NULL) {
            old[i] = route->next;
            *link_of(routes, route) = route;
        }
    }
    host_free(old);
    return true;
}

Route *routes_get(Routes *routes, Account *account, Stream *stream, Arena *arena)
{
    Place place = {core_of(account)->device, stream->key, arena ? arena->capture : 0};
    Route *route = routes_find(routes, stream, &place);

    if (route)
        return route;
    if ((routes->count == routes->bucket_count && !double_buckets(routes)) ||
        !(route = host_allocate(1, sizeof *route)))
        return NULL;
    if (arena) {
        arena->references++;
    } else if (!(arena = arena_new(&heap, account, ARENA_STREAM, stream, 0))) {
        host_free(route);
        return NULL;
    }
    *route = (Route){stream, place.capture, place.device, arena, .routes = routes};
    ring_append(&stream->routes, &route->of_stream);
    routes->count++;
    return *link_of(routes, route) = route;
}

static void remove_route(Route *route)
{
    *link_of(route->routes, route) = route->next;
    route->routes->count--;
    ring_remove(&route->of_stream);
    arena_release(&heap, route->arena);
    arena_release(&heap, route->after_graphs);
    host_free(route);
}

void routes_remove(Routes *routes, const Account *account, const Arena *arena)
{
    const Link *ring = arena ? &arena->stream->routes : NULL;

    for (Link *link = ring ? ring->prev : NULL; link != ring; link = link->prev) {
        if (OWNER_OF(Route, of_stream, link)->arena == arena) {
            remove_route(OWNER_OF(Route, of_stream, link));
            return;
        }
    }
    for (size_t i = 0; !arena && i < routes->bucket_count; i++) {
        for (Route *route = routes->buckets[i], *next; route; route = next) {
            next = route->next;
            if (!account || route->arena->account == account)
                remove_route(route);
        }
    }
}

bool routes_are_clear(const Stream *stream, bool of_crossed)
{
    for (Link *link = stream->routes.next; link != &stream->routes; link = link->next) {
        const Arena *arena = OWNER_OF(Route, of_stream, link)->arena;
        bool has_blocks = arena->references > 2; /* Its route and its account hold two. */
        bool has_crossed = arena->lists && arena->crossed && !arena_is_empty(arena->crossed);
        if (has_blocks || (of_crossed && has_crossed))
            return false;
    }
    return true;
}

bool routes_disown(Stream *stream)
{
    while (stream->routes.next != &stream->routes) {
        Route *route = OWNER_OF(Route, of_stream, stream->routes.next);
        if (!route->capture && route->arena->lists) {
            Arena *caches[] = {route->arena->crossed, route->after_graphs, route->arena};
            Arena *heir = core_unowned(route->arena->account, !stream_is_finished(stream));
            if (!heir)
                return false;
            model_disown(route->arena);
            for (Arena **cache = caches; cache < caches + 3; cache++)
                if (*cache)
                    arena_retire(&heap, *cache, heir);
        }
        remove_route(route);
    }
    return true;
}
