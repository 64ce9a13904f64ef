/* Blocks of one size, of which only the first in order is ever wanted: a list of pairing heaps.
 *
 * A block joins the list without a comparison, and most leave it, to merge with a neighbour, before
 * any request looks. Each operation takes logarithmic time, amortised.
 */
#ifndef ALLOCATOR_PAIRING_H
#define ALLOCATOR_PAIRING_H

#include "tree.h"

enum { BELOW, BESIDE };

static inline void pairing_push(Block **list, Block *block)
{
    block->child[BELOW] = NULL;
    tree_attach_or_clear(&block->child[BESIDE], *list);
    tree_attach(list, block);
}

/* Puts the later of two heaps below the earlier. The result's BESIDE link is left stale. */
static inline Block *pairing_meld(Block *a, Block *b)
{
    Block *pair[] = {a, b};
    bool a_first = block_lies_before(a, b);
    Block *top = pair[!a_first], *under = pair[a_first];

    tree_attach_or_clear(&under->child[BESIDE], top->child[BELOW]);
    tree_attach(&top->child[BELOW], under);
    return top;
}

/* Melds a list into one heap: in pairs on the way out, then one by one on the way back. */
static inline Block *pairing_meld_all(Block *heap)
{
    Block *pairs = NULL;

    while (heap->child[BESIDE]) {
        Block *rest = heap->child[BESIDE]->child[BESIDE];
        heap = pairing_meld(heap, heap->child[BESIDE]);
        if (!rest)
            break;
        heap->child[BESIDE] = pairs;
        pairs = heap;
        heap = rest;
    }
    while (pairs) {
        Block *rest = pairs->child[BESIDE];
        heap = pairing_meld(pairs, heap);
        pairs = rest;
    }
    heap->child[BESIDE] = NULL;
    return heap;
}

/* Returns the first block in order. The list must not be empty. */
static inline Block *pairing_first(Block **list)
{
    tree_attach(list, pairing_meld_all(*list));
    return *list;
}

static inline void pairing_remove(Block *block)
{
    Block *below = block->child[BELOW], *beside = block->child[BESIDE];

    if (below && beside) {
        below = pairing_meld_all(below);
        tree_attach(&below->child[BESIDE], beside);
    }
    tree_attach_or_clear(block->link, below ? below : beside);
}

#endif
