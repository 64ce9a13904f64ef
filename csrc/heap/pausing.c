/* An account whose memory has left the device, while its blocks keep their addresses. */
#include "internal.h"

void account_set_paused(Account *account, bool paused)
{
    Account *parent = paused ? account->parent : account->paused_parent;
    const Totals *own = &account->totals;
    uint64_t sign = paused ? -1 : 1;

    if (!parent)
        return;
    account->parent = paused ? NULL : parent;
    account->paused_parent = paused ? parent : NULL;
    for (; parent; parent = parent->parent) {
        Totals *totals = &parent->totals;
        for (Use use = 0; use < USE_COUNT; use++)
            totals->bytes[use] += sign * own->bytes[use];
        totals->idle += sign * own->idle;
        totals->requested += sign * own->requested;
        totals->live_blocks += sign * own->live_blocks;
        totals->window_peak = MAX(totals->window_peak, totals->bytes[USE_ALLOCATED]);
        totals->peak_allocated = MAX(totals->peak_allocated, totals->window_peak);
        totals->peak_reserved = MAX(totals->peak_reserved, heap_reserved(totals));
    }
}

bool block_has_contents(const Block *block)
{
    return block->state != BLOCK_FREE || block_use(block) == USE_GRAPH;
}
