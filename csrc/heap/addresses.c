/* From addresses to blocks. Segments lie in a treap by address, which only adding and removing one
 * changes. They may nest, since one pool can be the backing of another. */
#include "internal.h"

static bool lies_before(const Segment *a, const Segment *b)
{
    return a->address != b->address ? a->address < b->address : a->serial < b->serial;
}

static uint64_t priority(const Segment *segment)
{
    uint64_t hash = (segment->serial + UINT64_C(1)) * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

static Segment *with_child(Segment *parent, bool side, Segment *child)
{
    parent->child[side] = child;
    parent->subtree_end = parent->address + parent->size;
    for (int i = LESSER; i <= GREATER; i++)
        if (parent->child[i])
            parent->subtree_end = MAX(parent->subtree_end, parent->child[i]->subtree_end);
    return parent;
}

static Segment *inserted(Segment *root, Segment *segment)
{
    if (!root)
        return segment;
    bool side = lies_before(root, segment);
    Segment *below = inserted(root->child[side], segment);
    if (priority(below) <= priority(root))
        return with_child(root, side, below);
    return with_child(below, !side, with_child(root, side, below->child[!side]));
}

static Segment *joined(Segment *lesser, Segment *greater)
{
    if (!lesser || !greater)
        return lesser ? lesser : greater;
    if (priority(lesser) > priority(greater))
        return with_child(lesser, GREATER, joined(lesser->child[GREATER], greater));
    return with_child(greater, LESSER, joined(lesser, greater->child[LESSER]));
}

static Segment *without(Segment *root, const Segment *segment)
{
    if (root == segment)
        return joined(root->child[LESSER], root->child[GREATER]);
    bool side = lies_before(root, segment);
    return with_child(root, side, without(root->child[side], segment));
}

void addresses_add(Heap *heap, Segment *segment)
{
    segment->child[LESSER] = NULL;
    heap->by_address = inserted(heap->by_address, with_child(segment, GREATER, NULL));
}

void addresses_remove(Heap *heap, Segment *segment)
{
    heap->by_address = without(heap->by_address, segment);
}

static const uint64_t *first_from(const uint64_t *low, const uint64_t *high, uint64_t address)
{
    while (low < high) {
        const uint64_t *middle = low + (high - low) / 2;
        if (*middle < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void visit_subtree(const Segment *segment, const uint64_t *low, const uint64_t *high,
                          void (*visit)(Block *, uint64_t, void *), void *context)
{
    for (; segment && low < high; segment = segment->child[GREATER]) {
        high = first_from(low, high, segment->subtree_end);
        visit_subtree(segment->child[LESSER], low, high, visit, context);
        low = first_from(low, high, segment->address);

        Block *block = segment->first;
        for (const uint64_t *at = low; at < high && *at - segment->address < segment->size; at++) {
            uint64_t offset = *at - segment->address;
            if (segment->pages)
                block = heap_block_at(segment, offset);
            while (block->offset + block->size <= offset)
                block = block->next;
            visit(block, *at, context);
        }
    }
}

void heap_visit_addresses(const Heap *heap, const uint64_t *ascending, size_t count,
                          void (*visit)(Block *, uint64_t address, void *), void *context)
{
    if (count)
        visit_subtree(heap->by_address, ascending, ascending + count, visit, context);
}

bool heap_has_address(const Heap *heap, uint64_t address)
{
    const Segment *segment = heap->by_address;

    while (segment && address - segment->address >= segment->size) {
        const Segment *lesser = segment->child[LESSER];
        segment = lesser && lesser->subtree_end > address ? lesser : segment->child[GREATER];
    }
    return segment;
}

static void visit_blocks(const Segment *segment, void (*visit)(Block *, void *), void *context)
{
    for (; segment; segment = segment->child[GREATER]) {
        visit_blocks(segment->child[LESSER], visit, context);
        for (Block *block = segment->first; block; block = block->next)
            visit(block, context);
    }
}

void heap_visit_blocks(const Heap *heap, void (*visit)(Block *, void *), void *context)
{
    visit_blocks(heap->by_address, visit, context);
}
