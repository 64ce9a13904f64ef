/* The heap of the process, and each pool's part of it. All of it runs under the lock. */
#ifndef ALLOCATOR_CORE_H
#define ALLOCATOR_CORE_H

#include "history.h"
#include "model.h"

enum { STEADY_AFTER = 4096 /* requests */ };

typedef enum {
    COUNT_MISSES,
    COUNT_DEVICE_ALLOCS,
    COUNT_DEVICE_FREES,
    COUNT_RETRIES,
    COUNT_OOMS,
    COUNT_SKIPPED_EMPTY_CACHE,
    COUNT_WAITS,
    COUNT_WAIT_NANOSECONDS,
    COUNTERS,
} Counter;

/* One pool on one device or, as a parent, all of an allocator's pools there. */
typedef struct {
    Account account; /* first, so that `core_of` is a cast */
    int device;
    uint32_t pool_id;
    uint64_t max_idle;
    /* While memory is due to go back and cannot, the slow path looks again after this many frees,
     * and then at every free. It is 0 at other times. Only the value in a parent is read. */
    uint64_t look_again_in;
    uint64_t start_over_below; /* With fewer bytes than this allocated, every request misses. */
    Arena *unowned[2];         /* See `core_unowned`. */
    uint64_t red_zones;        /* the bytes that debug mode adds to each request */
    Model *model;
    uint64_t counts[COUNTERS];
} PoolCore;

static inline PoolCore *core_of(const Account *account)
{
    return (PoolCore *)account;
}

static inline int device_of(const Block *block)
{
    return core_of(block->segment->account)->device;
}

static inline int64_t arena_key(const Arena *arena)
{
    return arena->stream && arena->stream->key != ANY_STREAM ? arena->stream->key : NO_STREAM;
}

static inline void core_log(const Account *account, Action action, uint64_t address, uint64_t size,
                            int64_t stream, Stack *stack)
{
    const PoolCore *core = core_of(account);

    if (UNLIKELY(history.capacity) && !account->paused_parent)
        history_append(
            (Event){action, core->device, core->pool_id, address, size, stream, .stack = stack});
}

static inline void core_log_block(const Block *block, Action action, Stack *stack)
{
    core_log(block->segment->account, action, block_address(block), block->requested,
             arena_key(block->arena), stack);
}

static inline void core_count(Account *account, Counter counter, uint64_t amount)
{
    for (; account; account = account->parent ? account->parent : account->paused_parent)
        core_of(account)->counts[counter] += amount;
}

/* CuPy's pool would hardly grow for the hits of a program that has long been repeating itself. */
static inline bool is_worth_modelling(const Arena *arena, bool is_hit)
{
    const Account *account = arena->account;
    bool is_steady = account->totals.served > account->changed_after + STEADY_AFTER;

    return !(is_hit && is_steady && !arena->crossed) && arena->kind == ARENA_STREAM &&
           core_of(account)->device != HOST;
}

/* The bytes that this thread has freed, less those that it has allocated. */
extern _Thread_local int64_t net_freed;

/* Records an allocation, and takes over the reference to `stack`. Block and stack may be NULL. */
static inline Block *core_record_take(Block *block, Thread *maker, Stack *stack, bool is_hit)
{
    if (UNLIKELY(!block)) {
        stack_release(stack);
        return NULL;
    }
    block->maker = maker;
    net_freed -= block->size;
    if (block->size > HEAP_SMALL_MAX && is_worth_modelling(block->arena, is_hit))
        model_take(&core_of(block->arena->account)->model, block);
    core_log_block(block, ACTION_ALLOC, block->stack = stack);
    return block;
}

#define FREE_CREDIT (UINT64_C(32) << 20)

/* Returns how many more bytes the pool can take, and still hold hardly more than CuPy's pool would
 * after this request. Loans and padding, which may cost memory later, must fit in this credit. */
uint64_t core_credit(const Arena *, uint64_t size);

/* Returns the arena for cache that has no stream left, or NULL if the host is out of memory. With
 * `until_sync`, it is the arena for cache that work beyond any fence may still be using. */
Arena *core_unowned(Account *, bool until_sync);

/* Frees the block and logs that. If graphs use the block, it is held until the last lets go. Says
 * whether the slow path should look for memory to give back. */
bool core_return(Block *);

/* Returns the totals as they are reported, in which a paused pool holds nothing. */
Totals core_totals(const PoolCore *);

/* Returns the bytes that resuming would map, or 0 if the pool is not paused. */
uint64_t core_paused_bytes(const PoolCore *);

/* Pauses or resumes the pool. History shows its blocks and extents as freed by a pause, and as
 * allocated again by a resume. */
void core_set_paused(PoolCore *, bool paused);

#endif
