#include "uses.h"
#include "core.h"

/* A word can be a foreign address only in this range. Sizes and strides lie below it, and most
 * floating-point numbers above. */
#define LOWEST_FOREIGN (UINT64_C(1) << 32)
#define HIGHEST_FOREIGN (UINT64_C(1) << 57)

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

static bool is_last_in(const BlockQueue *queue, const Block *block)
{
    return length_of(queue) && block_in(queue, length_of(queue) - 1) == block;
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

/* Lets go of the dropped blocks or, without `dropped`, of all the others. If the host is out of
 * memory it stops early. */
static void let_go_of_some(BlockQueue *queue, bool dropped)
{
    for (size_t left = length_of(queue); left; left--) {
        Block *block = block_in(queue, 0);
        if ((block->state == BLOCK_HELD) != dropped && !enqueue(queue, block))
            return;
        let_go_of_first(queue);
    }
}

static bool note_pool(Vector *pool_ids, const Block *block)
{
    uint32_t id = core_of(block->segment->account)->pool_id, *ids = pool_ids->items;

    for (size_t i = pool_ids->count; i--;)
        if (ids[i] == id)
            return true;
    if ((ids = vector_push(pool_ids, sizeof *ids)))
        *ids = id;
    return ids;
}

static void note_address(Block *block, uint64_t address, void *context)
{
    GraphUses *uses = context;
    bool is_free = block->state == BLOCK_FREE;

    if (is_free ? block->arena->kind != ARENA_GRAPH
                : address - block_address(block) > block->requested)
        return;
    /* Arenas already keep a graph's temporaries and outputs, and let a pool's graphs share them. */
    bool is_kept =
        is_free || block->arena->capture == uses->capture || is_last_in(&uses->used, block);
    if (!(is_kept || enqueue(&uses->used, block)) || !note_pool(&uses->pool_ids, block))
        uses->reader.out_of_memory = true;
}

static void find_start(Block *block, uint64_t address, void *found)
{
    *(bool *)found |= block_address(block) == address &&
                      (block->state != BLOCK_FREE || block->arena->kind == ARENA_GRAPH);
}

/* A word that points at the start of one array is seldom meant as the end of its neighbour. */
static void note_end(Block *block, uint64_t last_byte, void *context)
{
    GraphUses *uses = context;
    uint64_t word = last_byte + 1;
    bool is_start = false;

    if (block->state == BLOCK_FREE || word != block_address(block) + block->requested)
        return;
    if (block->next)
        find_start(block->next, word, &is_start);
    else
        heap_visit_addresses(&heap, &word, 1, find_start, &is_start);
    if (!is_start)
        note_address(block, last_byte, uses);
    else if (block->arena->capture != uses->capture && !is_last_in(&uses->neighbours, block))
        uses->reader.out_of_memory |= !enqueue(&uses->neighbours, block);
}

static void note_if_foreign(GraphUses *uses, uint64_t word)
{
    if (word < LOWEST_FOREIGN || word > HIGHEST_FOREIGN || heap_has_address(&heap, word))
        return;
    uint64_t *slot = vector_push(&uses->foreign, sizeof *slot);
    if (slot)
        *slot = word;
    uses->reader.out_of_memory |= !slot;
}

static void note_addresses(const uint64_t *ascending, size_t count, bool are_ends, void *context)
{
    GraphUses *uses = context;

    runtime_lock();
    if (!uses->is_gone)
        heap_visit_addresses(&heap, ascending, count, are_ends ? note_end : note_address, uses);
    for (size_t i = 0; i < count && !are_ends; i++)
        if (!i || ascending[i] != ascending[i - 1])
            note_if_foreign(uses, ascending[i]);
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
    if (scanned && !uses->reader.missed_some)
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
    bool done = !queue || (enqueue(queue, block) &&
                           (queue != &uses->used || note_pool(&uses->pool_ids, block)));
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

void uses_drop_neighbours(GraphUses *uses)
{
    runtime_lock();
    let_go_of_some(&uses->neighbours, true);
    runtime_unlock();
}

static void hold_if_live(Block *block, void *context)
{
    GraphUses *uses = context;

    if (block->state == BLOCK_FREE || block->state == BLOCK_HELD ||
        block->arena->capture == uses->capture)
        return;
    /* A pool that is paused now is not one that the graph is meant to run with. */
    if (!enqueue(&uses->live, block) ||
        !(block->segment->account->paused_parent || note_pool(&uses->live_pool_ids, block)))
        uses->reader.out_of_memory = true;
}

bool uses_close(GraphUses *uses, bool nothing_added_since_scan)
{
    runtime_lock();
    uses->is_open = uses->reader.out_of_memory = false;
    uses->is_complete |= nothing_added_since_scan && !uses->reader.missed_some;
    if (uses->is_complete) {
        let_go_until(&uses->transient, HEAP_NEVER);
        let_go_until(&uses->undecided, HEAP_NEVER);
        let_go_until(&uses->live, HEAP_NEVER);
        uses->live_pool_ids.count = 0;
    } else if (!uses->is_gone) {
        let_go_of_some(&uses->live, false); /* Another library's capture may close many times. */
        heap_visit_blocks(&heap, hold_if_live, uses);
    }
    if (nothing_added_since_scan && !uses->is_scanning)
        nodes_forget(&uses->reader);
    bool done = !uses->reader.out_of_memory;
    runtime_unlock();
    return done;
}

void uses_release(GraphUses *uses)
{
    runtime_lock();
    uses->is_gone = true;
    let_go_until(&uses->transient, HEAP_NEVER);
    let_go_until(&uses->undecided, HEAP_NEVER);
    let_go_until(&uses->used, HEAP_NEVER);
    let_go_until(&uses->neighbours, HEAP_NEVER);
    let_go_until(&uses->live, HEAP_NEVER);
    runtime_unlock();
}

void uses_destroy(GraphUses *uses)
{
    vector_clear(&uses->used.blocks.all);
    vector_clear(&uses->undecided.blocks.all);
    vector_clear(&uses->transient.blocks.all);
    vector_clear(&uses->live.blocks.all);
    vector_clear(&uses->neighbours.blocks.all);
    vector_clear(&uses->pool_ids);
    vector_clear(&uses->live_pool_ids);
    vector_clear(&uses->foreign);
    nodes_forget(&uses->reader);
}
