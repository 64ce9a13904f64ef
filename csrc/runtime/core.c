#include "core.h"

_Thread_local int64_t net_freed;

uint64_t core_credit(const Arena *arena, uint64_t size)
{
    const Account *account = arena->account;
    uint64_t chunk = size > HEAP_SMALL_MAX && !model_fit(arena, size) ? size : 0;
    uint64_t floor = MAX(model_bytes(core_of(account)->model) + chunk, account->peak_demand);
    uint64_t allowed = floor + floor / 16 + FREE_CREDIT;
    uint64_t held = heap_reserved(&account->totals);

    return allowed - MIN(allowed, held);
}

Arena *core_unowned(Account *account, bool until_sync)
{
    Arena **arena = &core_of(account)->unowned[until_sync];
    Stream *any = until_sync ? stream_get(core_of(account)->device, ANY_STREAM) : NULL;

    if (!*arena && (any || !until_sync) &&
        (*arena = arena_new(&heap, account, ARENA_UNOWNED, any, 0)))
        arena_release(&heap, *arena); /* The account keeps it. */
    return *arena;
}

bool core_return(Block *block)
{
    Account *account = block->segment->account;
    bool over_max_cache = false;
    PoolCore *core;

    if (UNLIKELY(block->graphs)) {
        heap_defer(&heap, block, BLOCK_HELD);
        return false;
    }
    core_log_block(block, ACTION_FREE_COMPLETED, NULL);
    if (UNLIKELY(block->stack))
        stack_release(block->stack);
    if (block->modelled)
        model_free(block);
    heap_free(&heap, block);

    do {
        core = core_of(account);
        over_max_cache |= account->totals.idle > core->max_idle;
    } while ((account = account->parent));
    if (UNLIKELY(core->look_again_in > 1))
        return --core->look_again_in == 1;
    return over_max_cache | (core->look_again_in == 1);
}

Totals core_totals(const PoolCore *core)
{
    const Totals *all = &core->account.totals;

    if (!core->account.paused_parent)
        return *all;
    return (Totals){.served = all->served,
                    .peak_allocated = all->peak_allocated,
                    .peak_reserved = all->peak_reserved};
}

uint64_t core_paused_bytes(const PoolCore *core)
{
    const Totals *totals = &core->account.totals;
    return core->account.paused_parent ? heap_reserved(totals) - totals->idle : 0;
}

static void log_extents(Segment *segment, Action action)
{
    for (Extent *extent = NULL; (extent = extent_after(segment, extent));)
        core_log(segment->account, action, segment->address + extent->offset, extent->size, 0,
                 NULL);
}

static void log_blocks(const Segment *segment, bool paused)
{
    for (const Block *block = segment->first; block; block = block->next) {
        if (block->state == BLOCK_FREE)
            continue;
        if (!paused)
            core_log_block(block, ACTION_ALLOC, block->stack);
        if (paused == (block->state == BLOCK_ALLOCATED))
            core_log_block(block, ACTION_FREE_REQUESTED, block->stack);
        if (paused)
            core_log_block(block, ACTION_FREE_COMPLETED, NULL);
    }
}

void core_set_paused(PoolCore *core, bool paused)
{
    Account *account = &core->account;

    if (paused == (account->paused_parent != NULL))
        return;
    account_set_paused(account, false);
    for (Segment *each = account->segments; each && history.capacity; each = each->next) {
        if (!paused)
            log_extents(each, each->pages ? ACTION_SEGMENT_MAP : ACTION_SEGMENT_ALLOC);
        log_blocks(each, paused);
        if (paused)
            log_extents(each, each->pages ? ACTION_SEGMENT_UNMAP : ACTION_SEGMENT_FREE);
    }
    account_set_paused(account, paused);
}
