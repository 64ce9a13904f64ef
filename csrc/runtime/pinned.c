#include "pinned.h"
#include "core.h"
#include "table.h"

/* The last copy of a live pinned buffer on one stream */
typedef struct Copy {
    Stream *stream;
    Epoch queued_at;
    struct Copy *next;
} Copy;

static Table copies; /* by block */

void pinned_record_take(Block *block, Thread *thread)
{
    model_pin(&core_of(block->segment->account)->model, block->requested);
    if (thread) {
        bool is_first = thread->has_named || !thread->pinned.first;
        thread->pinned = (Span){is_first ? block->born : thread->pinned.first, block->born};
        thread->has_named = false;
    }
    heap.now++; /* Buffers are told apart by their epochs. */
}

bool pinned_record_copy(const Block *block, Stream *stream)
{
    Copy *first = table_find(&copies, (uintptr_t)block), *copy = first;

    while (copy && copy->stream != stream && copy->stream->done < copy->queued_at)
        copy = copy->next;
    if (!copy) {
        if (!(copy = host_allocate(1, sizeof *copy)))
            return false;
        if (first) {
            copy->next = first->next;
            first->next = copy;
        } else if (!table_add(&copies, (uintptr_t)block, copy)) {
            host_free(copy);
            return false;
        }
    }
    copy->stream = stream;
    stream_want(stream, copy->queued_at = heap.now);
    return true;
}

bool pinned_hold_for_copies(Deferred *deferred, const Block *block)
{
    Copy *copy = table_remove(&copies, (uintptr_t)block);
    bool any = copy;

    for (Copy *next; copy; copy = next) {
        deferred_hold(deferred, copy->stream, copy->queued_at);
        next = copy->next;
        host_free(copy);
    }
    return any;
}

static bool end_guesses(Queue *guesses, const Account *account, uint64_t size)
{
    size_t count = queue_length(guesses), kept = 0;

    for (size_t i = 0; i < count; i++) {
        Hold hold = *QUEUE_AT(Hold, *guesses, i);
        const Block *block = hold.deferred->block;
        if (!block || (block->segment->account == account &&
                       model_reuses_pinned(core_of(account)->model, block, size)))
            deferred_let_go(hold.deferred);
        else
            *QUEUE_AT(Hold, *guesses, kept++) = hold;
    }
    guesses->all.count -= count - kept;
    return kept < count;
}

static bool can_pin_more(const Account *account, uint64_t size)
{
    return heap_reserved(&account->totals) + model_pinned_size(size) <=
           model_bytes_after_pin(core_of(account)->model, size) + FREE_CREDIT;
}

bool pinned_end_guesses(const Account *account, uint64_t size)
{
    bool any = false;

    if (!core_of(account)->model || can_pin_more(account, size))
        return false;
    for (Link *link = active_streams.next; link != &active_streams; link = link->next)
        any |= end_guesses(&OWNER_OF(Stream, active, link)->guesses, account, size);
    return any;
}
