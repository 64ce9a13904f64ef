/* Free blocks in exact best-fit order: bins under a bitmap, and a treap in each bin.
 *
 * The bins find the right neighbourhood in a few instructions. The treaps keep the order exact,
 * so the block just freed is found again, and bound the cost when one bin holds a million blocks.
 */
#ifndef ALLOCATOR_FREELIST_H
#define ALLOCATOR_FREELIST_H

#include "heap.h"

enum { BIN_STEP_BITS = 4, BIN_COUNT = 512, BIN_WORDS = BIN_COUNT / 64 };

struct FreeList {
    uint64_t occupied_words;
    uint64_t occupied[BIN_WORDS];
    Block *bins[BIN_COUNT];
};

/* Sixteen bins per doubling; the last takes all that is larger. */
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
    if (a->size != b->size)
        return a->size < b->size;
    return a->serial != b->serial ? a->serial < b->serial : a->offset < b->offset;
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

static inline void freelist_insert(FreeList *list, Block *block)
{
    unsigned bin = bin_of(block->size);
    Block **link = &list->bins[bin];
    Block **lesser = &block->left, **greater = &block->right;

    if (*link == NULL) {
        list->occupied[bin / 64] |= UINT64_C(1) << bin % 64;
        list->occupied_words |= UINT64_C(1) << bin / 64;
    } else {
        uint64_t priority = treap_priority(block);
        while (*link && treap_priority(*link) > priority)
            link = block_precedes(block, *link) ? &(*link)->left : &(*link)->right;
        /* The subtree that the block displaces is split into its two children. */
        for (Block *rest = *link; rest;) {
            if (block_precedes(rest, block)) {
                treap_attach(lesser, rest);
                lesser = &rest->right;
                rest = rest->right;
            } else {
                treap_attach(greater, rest);
                greater = &rest->left;
                rest = rest->left;
            }
        }
    }
    *lesser = *greater = NULL;
    treap_attach(link, block);
}

static inline void freelist_remove(FreeList *list, Block *block)
{
    Block **link = block->link;
    Block *lesser = block->left, *greater = block->right;

    while (lesser && greater) {
        if (treap_priority(lesser) > treap_priority(greater)) {
            treap_attach(link, lesser);
            link = &lesser->right;
            lesser = lesser->right;
        } else {
            treap_attach(link, greater);
            link = &greater->left;
            greater = greater->left;
        }
    }
    if (lesser || greater) {
        treap_attach(link, lesser ? lesser : greater);
        return;
    }
    *link = NULL;
    uintptr_t bin = ((uintptr_t)link - (uintptr_t)list->bins) / sizeof *link;
    if (bin < BIN_COUNT && !(list->occupied[bin / 64] &= ~(UINT64_C(1) << bin % 64)))
        list->occupied_words &= ~(UINT64_C(1) << bin / 64);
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

static inline Block *freelist_best_fit(const FreeList *list, uint64_t size)
{
    unsigned bin = bin_of(size);
    Block *best = NULL;

    for (Block *node = list->bins[bin]; node;) {
        best = node->size >= size ? node : best;
        node = node->size >= size ? node->left : node->right;
    }
    if (best)
        return best;
    bin = freelist_next_bin(list, bin + 1);
    if (bin == BIN_COUNT)
        return NULL;
    for (best = list->bins[bin]; best->left;)
        best = best->left;
    return best;
}

#endif
