/* What the two shapes of a bin share: the order of free blocks, and how they link up.
 *
 * A free block has two children, and knows the link that points to it. So it can leave without a
 * search, and a walk needs no stack however deep the tree.
 */
#ifndef ALLOCATOR_TREE_H
#define ALLOCATOR_TREE_H

#include "heap.h"

/* Blocks are never ordered by address, so that the same calls give the same layout in every run. */
static inline bool block_lies_before(const Block *a, const Block *b)
{
    return ((__uint128_t)a->serial << 64 | a->offset) < ((__uint128_t)b->serial << 64 | b->offset);
}

static inline bool block_precedes(const Block *a, const Block *b)
{
    /* This avoids branches, which the processor could not predict. */
    return (a->size < b->size) | ((a->size == b->size) & block_lies_before(a, b));
}

static inline void tree_attach(Block **link, Block *block)
{
    *link = block;
    block->link = link;
}

static inline void tree_attach_or_clear(Block **link, Block *block)
{
    *link = block;
    if (block)
        block->link = link;
}

/* The block must not be a root. A pair of children is aligned to its own size, so rounding a link's
 * address down finds the pair, and so the parent. */
static inline Block *tree_parent(const Block *block)
{
    _Static_assert((_Alignof(Block) | offsetof(Block, child)) % sizeof block->child == 0,
                   "the children must be aligned as a pair");
    uintptr_t pair = (uintptr_t)block->link & ~(sizeof block->child - 1);
    return (Block *)(pair - offsetof(Block, child));
}

/* Steps through every block under `root`, parents first. NULL after the last. */
static inline Block *tree_next(const Block *root, const Block *block)
{
    if (block->child[0] || block->child[1])
        return block->child[!block->child[0]];
    for (; block != root; block = tree_parent(block)) {
        Block *second = tree_parent(block)->child[1];
        if (second && second != block)
            return second;
    }
    return NULL;
}

#endif
