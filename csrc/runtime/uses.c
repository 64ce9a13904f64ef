#include "uses.h"
#include "core.h"

static bool enqueue(BlockQueue *queue, Block *block)
{
    Block **slot =
        block->graphs < HEAP_MAX_GRAPHS ? vector_push(&queue->blocks.all, sizeof *slot) : NULL;

    if (slot) {
        *slot = block;
        block->graphs++;
        queue->bytes += block->size;
    }
    return slot;
}

static size_t length_of(const BlockQueue *queue)
{
    return queue_length(&queue->blocks);
}

static Block *block_in(const BlockQueue *queue, size_t index)
{
    return *QUEUE_AT(Block *, queue->blocks, index);
}

static void let_go_of_first(BlockQueue *queue)
{
    Block *block = block_in(queue, 0);

    queue->bytes -= block->size;
    queue_pop(&queue->blocks, sizeof block);
    if (--block->graphs == 0 && block->state == BLOCK_HELD)
        core_return(block);
}

static void let_go_until(BlockQueue *queue, Epoch freed_by)
{
    while (length_of(queue) && block_in(queue, 0)->freed_at <= freed_by)
        let_go_of_first(queue);
}

static bool note_pool(GraphUses *uses, const Block *block)
{
    uint32_t id = core_of(block->segment->account)->pool_id, *ids = uses->pool_ids.items;

    for (size_t i = uses->pool_ids.count; i--;)
        if (ids[i] == id)
            return true;
    if ((ids = vector_push(&uses->pool_ids, sizeof *ids)))
        *ids = id;
    return ids;
}

static void note_address(Block *block, uint64_t address, void *context)
{
    GraphUses *uses = context;
    bool is_free = block->state == BLOCK_FREE;
    size_t listed = length_of(&uses->used);

    if (is_free ? block->arena->kind != ARENA_GRAPH
                : address - block_address(block) > block->requested)
        return;
    /* Arenas already keep a graph's temporaries and outputs, and let a pool's graphs share them. */
    bool is_kept = is_free || block->arena->capture == uses->capture ||
                   (listed && block_in(&uses->used, listed - 1) == block);
    if (!(is_kept || enqueue(&uses->used, block)) || !note_pool(uses, block))
        uses->reader.out_of_memory = true;
}

static void note_addresses(const uint64_t *ascending, size_t count, void *context)
{
    GraphUses *uses = context;

    runtime_lock();
    if (!uses->is_gone)
        heap_visit_addresses(&heap, ascending, count, note_address, uses);
    runtime_unlock();
}

void uses_init(GraphUses *uses, uint64_t capture)
{
    runtime_lock();
    *uses = (GraphUses){capture, heap.now++, .reader = {note_addresses, uses}, .is_open = true};
    runtime_unlock();
}

bool uses_scan(GraphUses *uses, intptr_t stream, bool thorough, bool decides)
{
    uint64_t capture;
    void *graph;

    if (driver_capture(stream, &capture, &graph) || capture != uses->capture)
        return false;
    runtime_lock();
    bool is_taken = uses->is_scanning;
    Epoch began = heap.now++;
    uses->is_scanning = true;
    runtime_unlock();
    if (is_taken)
        return false;

    bool scanned = nodes_read(&uses->reader, graph, thorough);
    runtime_lock();
    if (scanned)
        let_go_until(&uses->transient, began);
    if (scanned && decides && !uses->reader.missed_some)
        let_go_until(&uses->undecided, began);
    uses->is_scanning = false;
    runtime_unlock();
    return scanned;
}

/* Returns NULL if the block need not be listed. */
static BlockQueue *queue_for(GraphUses *uses, const Block *block, Claim claim)
{
    if (claim == CLAIM_CERTAIN)
        return &uses->used;
    if (claim == CLAIM_FREED_OUTSIDE && block->born > uses->began_at)
        return uses->is_open ? &uses->transient : NULL;
    return uses->is_complete ? NULL : &uses->undecided;
}

bool uses_claim(GraphUses *uses, Block *block, Claim claim)
{
    runtime_lock();
    BlockQueue *queue = uses->is_gone ? NULL : queue_for(uses, block, claim);
    bool done =
        !queue || (enqueue(queue, block) && (queue != &uses->used || note_pool(uses, block)));
    while (uses->transient.bytes > MAX_TRANSIENT_BYTES && length_of(&uses->transient) > 1)
        let_go_of_first(&uses->transient);
    runtime_unlock();
    return done;
}

void uses_drop_transient(GraphUses *uses)
{
    runtime_lock();
    let_go_until(&uses->transient, HEAP_NEVER);
    runtime_unlock();
}

void uses_close(GraphUses *uses, bool nothing_added_since_scan)
{
    runtime_lock();
    uses->is_open = false;
    uses->is_complete |= nothing_added_since_scan && !uses->reader.missed_some;
    let_go_until(&uses->transient, HEAP_NEVER);
    if (uses->is_complete)
        let_go_until(&uses->undecided, HEAP_NEVER);
    if (nothing_added_since_scan && !uses->is_scanning)
        nodes_forget(&uses->reader);
    runtime_unlock();
}

void uses_release(GraphUses *uses)
{
    runtime_lock();
    uses->is_gone = true;
    let_go_until(&uses->transient, HEAP_NEVER);
    let_go_until(&uses->undecided, HEAP_NEVER);
    let_go_until(&uses->used, HEAP_NEVER);
    runtime_unlock();
}

void uses_destroy(GraphUses *uses)
{
    vector_clear(&uses->used.blocks.all);
    vector_clear(&uses->undecided.blocks.all);
    vector_clear(&uses->transient.blocks.all);
    vector_clear(&uses->pool_ids);
    nodes_forget(&uses->reader);
}
