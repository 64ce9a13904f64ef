/* Free blocks in exact best-fit order: bins under a bitmap, which find the right neighbourhood in a
 * few instructions.
 *
 * Each size below 1 MiB has a bin of its own, which is a list of pairing heaps. Larger sizes share
 * bins. There a block waits in a plain list until a request looks, and only then joins the bin's
 * treap, because most merge with a neighbour first. Either way the order is exact, so the block
 * just freed is found again, and the cost stays logarithmic when one bin holds a million blocks.
 */
#ifndef ALLOCATOR_FREELIST_H
#define ALLOCATOR_FREELIST_H

#include "pairing.h"
#include "treap.h"

/* Shared bins go 32 to a doubling, up to 1 TiB. The last takes all that is larger. */
enum { ONE_SIZE_BITS = 11, ONE_SIZE_BINS = 1 << ONE_SIZE_BITS };
enum { STEP_BITS = 5, SHARED_BINS = 20 << STEP_BITS };
enum { BIN_COUNT = ONE_SIZE_BINS + SHARED_BINS, BIN_WORDS = BIN_COUNT / 64 };
_Static_assert(BIN_COUNT % 64 == 0 && BIN_WORDS < 64, "two levels of bitmap must cover the bins");

struct FreeList {
    Arena *arena;
    Link stocked;
    uint64_t occupied_words;
    uint64_t occupied[BIN_WORDS];
    Block *heads[BIN_COUNT];
    Block *treaps[SHARED_BINS];
};

static inline unsigned bin_of(uint64_t size)
{
    uint64_t units = size / HEAP_UNIT;

    if (units < ONE_SIZE_BINS)
        return units;
    unsigned doublings = 63 - __builtin_clzll(units / ONE_SIZE_BINS);
    unsigned step = (units >> (doublings + ONE_SIZE_BITS - STEP_BITS)) % (1 << STEP_BITS);
    unsigned bin = ONE_SIZE_BINS + (doublings << STEP_BITS) + step;
    return bin < BIN_COUNT ? bin : BIN_COUNT - 1;
}

static inline Block *bin_treap(const FreeList *list, unsigned bin)
{
    return bin < ONE_SIZE_BINS ? NULL : list->treaps[bin - ONE_SIZE_BINS];
}

static inline void freelist_insert(FreeList *list, Block *block)
{
    unsigned bin = bin_of(block->size);

    list->occupied[bin / 64] |= UINT64_C(1) << bin % 64;
    list->occupied_words |= UINT64_C(1) << bin / 64;
    pairing_push(&list->heads[bin], block);
}

static inline void freelist_remove(FreeList *list, Block *block)
{
    unsigned bin = bin_of(block->size);

    if (bin < ONE_SIZE_BINS)
        pairing_remove(block);
    else
        /* This suits the plain list too, which is a treap with only greater children. */
        treap_remove(block);

    bool emptied = !list->heads[bin] & !bin_treap(list, bin);
    list->occupied[bin / 64] &= ~((uint64_t)emptied << bin % 64);
    list->occupied_words &= ~((uint64_t)!list->occupied[bin / 64] << bin / 64);
}

/* Returns the first bin from `bin` on that holds a block, or BIN_COUNT. */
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

/* Returns the last bin before `bin` that holds a block, or BIN_COUNT. */
static inline unsigned freelist_previous_bin(const FreeList *list, unsigned bin)
{
    unsigned word = bin / 64;
    uint64_t bits = list->occupied[word] & ((UINT64_C(1) << bin % 64) - 1);
    uint64_t earlier_words = list->occupied_words & ((UINT64_C(1) << word) - 1);

    if (!bits && !earlier_words)
        return BIN_COUNT;
    if (!bits)
        bits = list->occupied[word = 63 - __builtin_clzll(earlier_words)];
    return word * 64 + 63 - __builtin_clzll(bits);
}

static inline Block *shared_bin_best_fit(FreeList *list, unsigned bin, uint64_t size)
{
    Block **treap = &list->treaps[bin - ONE_SIZE_BINS], *head = list->heads[bin];

    if (!*treap && !head->child[BESIDE]) /* A lone block needs no ordering. */
        return head->size >= size ? head : NULL;
    for (Block *block; (block = list->heads[bin]);) {
        list->heads[bin] = block->child[BESIDE];
        treap_insert(treap, block);
    }
    return treap_best_fit(*treap, size);
}

static inline Block *freelist_best_fit(FreeList *list, uint64_t size)
{
    /* Only the request's own bin can hold blocks and yet no fit. */
    for (unsigned bin = bin_of(size); (bin = freelist_next_bin(list, bin)) < BIN_COUNT; bin++) {
        if (bin < ONE_SIZE_BINS)
            return pairing_first(&list->heads[bin]);
        Block *best = shared_bin_best_fit(list, bin, size);
        if (best)
            return best;
    }
    return NULL;
}

#endif
