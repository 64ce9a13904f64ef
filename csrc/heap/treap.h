/* Blocks of mixed sizes, searched for the least that is large enough: a treap. */
#ifndef ALLOCATOR_TREAP_H
#define ALLOCATOR_TREAP_H

#include "tree.h"

enum { LESSER, GREATER };

/* The priority shapes the tree but not its order, so it may depend on a host address. */
static inline uint64_t treap_priority(const Block *block)
{
    uint64_t hash = (uintptr_t)block * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

static inline void treap_insert(Block **link, Block *block)
{
    Block **open[] = {&block->child[LESSER], &block->child[GREATER]};
    uint64_t priority = treap_priority(block);

    while (*link && treap_priority(*link) > priority)
        link = &(*link)->child[!block_precedes(block, *link)];
    /* The subtree that the block displaces is split into its two children. */
    for (Block *rest = *link; rest;) {
        bool side = !block_precedes(rest, block);
        tree_attach(open[side], rest);
        open[side] = &rest->child[!side];
        rest = *open[side];
    }
    *open[LESSER] = *open[GREATER] = NULL;
    tree_attach(link, block);
}

static inline void treap_remove(Block *block)
{
    Block **link = block->link;
    Block *rest[] = {block->child[LESSER], block->child[GREATER]};

    while (rest[LESSER] && rest[GREATER]) {
        bool side = treap_priority(rest[GREATER]) > treap_priority(rest[LESSER]);
        tree_attach(link, rest[side]);
        link = &rest[side]->child[!side];
        rest[side] = *link;
    }
    tree_attach_or_clear(link, rest[!rest[LESSER]]);
}

static inline Block *treap_best_fit(Block *root, uint64_t size)
{
    Block *best = NULL;

    for (Block *node = root; node; node = node->child[node->size < size])
        best = node->size >= size ? node : best;
    return best;
}

#endif
