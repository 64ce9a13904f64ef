/* Free blocks in exact best-fit order: bins under a bitmap, and a treap in each bin.
 *
 * The bins find the right neighbourhood in a few instructions. The treaps keep the order exact,
 * so the block just freed is found again, and bound the cost when one bin holds a million blocks.
 *
 * Most free blocks merge with a neighbour before any request looks in their bin, so a block waits
 * in a plain list until one does. That list is a tree with only greater children, so removing a
 * block and walking the blocks need not tell the two apart.
 */
#ifndef ALLOCATOR_FREELIST_H
#define ALLOCATOR_FREELIST_H

#include "heap.h"

enum { LESSER, GREATER };
enum { BIN_STEP_BITS = 5, BIN_COUNT = 896, BIN_WORDS = BIN_COUNT / 64 };

typedef struct {
    Block *sorted, *waiting;
} Bin;

struct FreeList {
    uint64_t occupied_words;
    uint64_t occupied[BIN_WORDS];
    Bin bins[BIN_COUNT];
};

/* 32 bins per doubling; the last takes all that is larger. */
static inline unsigned bin_of(uint64_t size)
{
    uint64_t units = size / HEAP_UNIT;
    unsigned shift = 63 - BIN_STEP_BITS - __builtin_clzll(units | 1 << BIN_STEP_BITS);
    unsigned bin = (shift << BIN_STEP_BITS) + (unsigned)(units >> shift);
    return bin < BIN_COUNT ? bin : BIN_COUNT - 1;
}

/* Never by address, so that the same calls give the same layout in every run. */
static inline bool block_precedes(const Block *a, const Block *b)
{
    /* Without branches, which the processor could only guess at. */
    bool earlier = (a->serial < b->serial) | ((a->serial == b->serial) & (a->offset < b->offset));
    return (a->size < b->size) | ((a->size == b->size) & earlier);
}

/* Shapes the tree, and has no say in the order. */
static inline uint64_t treap_priority(const Block *block)
{
    uint64_t hash = (uintptr_t)block * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

static inline void treap_attach(Block **link, Block *block)
{
    *link = block;
    block->link = link;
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
        treap_attach(open[side], rest);
        open[side] = &rest->child[!side];
        rest = *open[side];
    }
    *open[LESSER] = *open[GREATER] = NULL;
    treap_attach(link, block);
}

static inline void freelist_insert(FreeList *list, Block *block)
{
    unsigned bin = bin_of(block->size);
    Block **head = &list->bins[bin].waiting;

    list->occupied[bin / 64] |= UINT64_C(1) << bin % 64;
    list->occupied_words |= UINT64_C(1) << bin / 64;
    block->child[LESSER] = block->child[GREATER] = NULL;
    if (*head)
        treap_attach(&block->child[GREATER], *head);
    treap_attach(head, block);
}

static inline void freelist_remove(FreeList *list, Block *block)
{
    Block **link = block->link;
    Block *rest[] = {block->child[LESSER], block->child[GREATER]};

    while (rest[LESSER] && rest[GREATER]) {
        bool side = treap_priority(rest[GREATER]) > treap_priority(rest[LESSER]);
        treap_attach(link, rest[side]);
        link = &rest[side]->child[!side];
        rest[side] = *link;
    }
    if (rest[LESSER] || rest[GREATER]) {
        treap_attach(link, rest[!rest[LESSER]]);
        return;
    }
    *link = NULL;
    uintptr_t bin = ((uintptr_t)link - (uintptr_t)list->bins) / sizeof(Bin);
    if (bin < BIN_COUNT) {
        bool emptied = !list->bins[bin].sorted & !list->bins[bin].waiting;
        list->occupied[bin / 64] &= ~((uint64_t)emptied << bin % 64);
        list->occupied_words &= ~((uint64_t)!list->occupied[bin / 64] << bin / 64);
    }
}

/* The first bin from `bin` on that holds a block, or BIN_COUNT. */
static inline unsigned freelist_next_bin(const FreeList *list, unsigned bin)
{
    if (bin >= BIN_COUNT)
        return BIN_COUNT;
    unsigned word = bin / 64;
    uint64_t bits = list->occupied[word] >> bin % 64;
    if (bits)
        return bin + __builtin_ctzll(bits);
    uint64_t later_words = list->occupied_words >> (word + 1);
    if (!later_words)
        return BIN_COUNT;
    word += 1 + __builtin_ctzll(later_words);
    return word * 64 + __builtin_ctzll(list->occupied[word]);
}

static inline Block *bin_best_fit(Bin *bin, uint64_t size)
{
    Block *best = NULL;

    while (bin->waiting) {
        Block *block = bin->waiting;
        bin->waiting = block->child[GREATER];
        treap_insert(&bin->sorted, block);
    }
    for (Block *node = bin->sorted; node; node = node->child[node->size < size])
        best = node->size >= size ? node : best;
    return best;
}

static inline Block *freelist_best_fit(FreeList *list, uint64_t size)
{
    /* Only the request's own bin can hold blocks and yet no fit. */
    for (unsigned bin = bin_of(size); (bin = freelist_next_bin(list, bin)) < BIN_COUNT; bin++) {
        Block *best = bin_best_fit(&list->bins[bin], size);
        if (best)
            return best;
    }
    return NULL;
}

#endif
