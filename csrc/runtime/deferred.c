#include "deferred.h"
#include "core.h"

#include <string.h>

static Vector queue;

int block_record_use(Block *block, Place place, void *keeper)
{
    const Arena *own = block->arena;
    StreamUse *use;

    /* A use on the block's own stream needs no record, unless that stream is gone and its handle
     * now belongs to another. */
    if (own->kind == ARENA_STREAM && !own->successor && !place.capture && own->stream &&
        own->stream == stream_find(place.device, place.stream) && block->born >= own->stream->began)
        return 0;
    for (use = block->streams; use; use = use->next)
        if (place_equals(&use->place, &place))
            return 0;
    if (!(use = host_allocate(1, sizeof *use)))
        return -1;
    *use = (StreamUse){place, keeper, block->streams};
    block->streams = use;
    return 1;
}

Deferred *deferred_new(Block *block)
{
    Deferred *deferred = host_allocate(1, sizeof *deferred);

    heap_defer(&heap, block, deferred ? BLOCK_PENDING : BLOCK_LOST);
    if (deferred)
        *deferred = (Deferred){block, 1};
    return deferred;
}

void deferred_lose(Deferred *deferred)
{
    if (deferred && deferred->block) {
        heap_defer(&heap, deferred->block, BLOCK_LOST);
        deferred->block = NULL;
    }
}

static void add_hold(Queue *holds, Deferred *deferred, Stream *stream, Epoch until)
{
    if (!deferred || (stream && stream->done >= until))
        return;
    Hold *hold = stream ? vector_push(&holds->all, sizeof *hold) : NULL;
    if (hold) {
        *hold = (Hold){deferred, until};
        deferred->holds++;
        stream_want(stream, until);
    } else {
        deferred_lose(deferred);
    }
}

void deferred_hold(Deferred *deferred, Stream *stream, Epoch until)
{
    add_hold(stream ? &stream->holds : NULL, deferred, stream, until);
}

void deferred_guess(Deferred *deferred, Stream *stream, Epoch until)
{
    add_hold(&stream->guesses, deferred, stream, until);
}

bool deferred_let_go(Deferred *deferred)
{
    if (!deferred || --deferred->holds)
        return false;
    Block *block = deferred->block;
    host_free(deferred);
    return block && core_return(block);
}

static void drop_finished(Queue *holds, const Stream *stream)
{
    while (queue_length(holds) && QUEUE_AT(Hold, *holds, 0)->until <= stream->done) {
        deferred_let_go(QUEUE_AT(Hold, *holds, 0)->deferred);
        queue_pop(holds, sizeof(Hold));
    }
}

void deferred_catch_up(Stream *stream)
{
    drop_finished(&stream->holds, stream);
    drop_finished(&stream->guesses, stream);
}

void deferred_push(Deferred *deferred, Place place)
{
    DeferredFree *entry = deferred && deferred->block ? vector_push(&queue, sizeof *entry) : NULL;

    if (entry) {
        *entry = (DeferredFree){deferred, place, thread_serial(), false};
    } else {
        deferred_lose(deferred);
        deferred_let_go(deferred);
    }
}

bool deferred_pop(DeferredFree *found)
{
    DeferredFree *entries = queue.items;

    for (size_t i = queue.count; i--;) {
        if (entries[i].abandoned || entries[i].thread == thread_serial()) {
            *found = entries[i];
            memmove(entries + i, entries + i + 1, (--queue.count - i) * sizeof *entries);
            return true;
        }
    }
    return false;
}

void deferred_abandon(void)
{
    DeferredFree *entries = queue.items;

    for (size_t i = queue.count; i--;) {
        if (entries[i].thread != thread_serial())
            continue;
        if (entries[i].abandoned)
            break; /* The thread's earlier frees are abandoned too. */
        entries[i].abandoned = true;
    }
}
