/* How heaps, accounts, arenas and segments begin and end. */
#include "internal.h"

enum { SLAB_BLOCKS = 512 };

struct Slab {
    struct Slab *next;
    char room[SLAB_BLOCKS * sizeof(Block) + _Alignof(Block)]; /* `allocate` aligns less strictly */
};

#define LIST_PUSH(head, item) \
    do { \
        (item)->prev = NULL; \
        (item)->next = (head); \
        if (head) \
            (head)->prev = (item); \
        (head) = (item); \
    } while (0)

#define LIST_UNLINK(head, item) \
    do { \
        *((item)->prev ? &(item)->prev->next : &(head)) = (item)->next; \
        if ((item)->next) \
            (item)->next->prev = (item)->prev; \
    } while (0)

void heap_init(Heap *heap, void *(*allocate)(size_t, size_t), void (*deallocate)(void *))
{
    *heap = (Heap){.allocate = allocate, .deallocate = deallocate, .now = HEAP_FIRST_EPOCH + 1};
}

void heap_destroy(Heap *heap)
{
    while (heap->slabs) {
        struct Slab *slab = heap->slabs;
        heap->slabs = slab->next;
        heap->deallocate(slab);
    }
}

bool heap_add_slab(Heap *heap)
{
    struct Slab *slab = heap->allocate(1, sizeof *slab);

    if (!slab)
        return false;
    slab->next = heap->slabs;
    heap->slabs = slab;
    Block *blocks = (Block *)(slab->room + -(uintptr_t)slab->room % _Alignof(Block));
    for (int i = SLAB_BLOCKS - 1; i >= 0; i--)
        node_delete(heap, &blocks[i]);
    return true;
}

void account_init(Account *account, Account *parent)
{
    account->parent = parent;
    account->waste.least = UINT64_MAX;
    ring_init(&account->idle_extents);
    for (SizeClass size_class = 0; size_class < CLASS_COUNT; size_class++)
        ring_init(&account->stocked[size_class]);
}

static void arena_unlist(Heap *heap, Arena *arena)
{
    LIST_UNLINK(arena->account->arenas, arena);
    for (FreeList *list = arena->lists; list < arena->lists + CLASS_COUNT; list++)
        ring_remove(&list->stocked);
    heap->deallocate(arena->lists);
    arena->lists = NULL;
    arena_release(heap, arena);
}

void account_destroy(Heap *heap, Account *account)
{
    while (account->arenas)
        arena_unlist(heap, account->arenas);
}

Arena *arena_new(Heap *heap, Account *account, ArenaKind kind, struct Stream *stream,
                 uint64_t capture)
{
    Arena **only = kind == ARENA_UNMAPPED ? &account->holes : &account->transit;

    if (kind >= ARENA_UNMAPPED && *only) {
        (*only)->references++;
        return *only;
    }
    Arena *arena = heap->allocate(1, sizeof *arena);
    FreeList *lists = heap->allocate(CLASS_COUNT, sizeof *lists);

    if (!arena || !lists) {
        heap->deallocate(arena);
        heap->deallocate(lists);
        return NULL;
    }
    *arena = (Arena){
        .lists = lists,
        .account = account,
        .references = 2,
        .kind = kind,
        .idle_use = kind == ARENA_GRAPH      ? USE_GRAPH
                    : kind >= ARENA_UNMAPPED ? USE_UNMAPPED
                                             : USE_CACHED,
        .stream = stream,
        .capture = capture,
    };
    for (FreeList *list = lists; list < lists + CLASS_COUNT; list++)
        list->arena = arena;
    if (kind >= ARENA_UNMAPPED)
        *only = arena;
    LIST_PUSH(account->arenas, arena);
    return arena;
}

void arena_release(Heap *heap, Arena *arena)
{
    while (arena && --arena->references == 0) {
        Arena *successor = arena->successor;
        heap->deallocate(arena);
        arena = successor;
    }
}

bool arena_is_empty(const Arena *arena)
{
    return arena->references == 1 && !arena->lists[CLASS_SMALL].occupied_words &&
           !arena->lists[CLASS_LARGE].occupied_words;
}

/* Unlists and returns any one block, or NULL if the list is empty. */
static Block *pop_any(FreeList *list)
{
    unsigned bin = freelist_next_bin(list, 0);

    if (bin >= BIN_COUNT)
        return NULL;
    Block *block = list->heads[bin] ? list->heads[bin] : bin_treap(list, bin);
    freelist_remove(list, block);
    return block;
}

void arena_visit_free(const Arena *arena, void (*visit)(const Block *, void *), void *context)
{
    for (FreeList *list = arena->lists; list < arena->lists + CLASS_COUNT; list++) {
        Block *popped = NULL, *block;
        for (; (block = pop_any(list)); popped = block)
            block->child[0] = popped;
        while ((block = popped)) {
            popped = block->child[0];
            freelist_insert(list, block);
            visit(block, context);
        }
    }
}

void arena_retire(Heap *heap, Arena *arena, Arena *successor)
{
    for (FreeList *list = arena->lists; list < arena->lists + CLASS_COUNT; list++) {
        for (Block *block; (block = pop_any(list));) {
            recount(block, arena->idle_use, successor->idle_use);
            block_enlist(heap, block, successor);
        }
    }
    arena->successor = successor;
    successor->references++;
    arena_unlist(heap, arena);
}

/* A segment enters and leaves an account as unmapped bytes, which no figure reports. */
static void count_unmapped(Account *account, uint64_t change)
{
    for (; account; account = account->parent)
        account->totals.bytes[USE_UNMAPPED] += change;
}

static void segment_link(Heap *heap, Segment *segment, Arena *arena)
{
    segment->account = arena->account;
    LIST_PUSH(segment->account->segments, segment);
    count_unmapped(segment->account, segment->size);
    segment->account->padding += segment->padding;
    recount(segment->first, USE_UNMAPPED, arena->idle_use);
    block_enlist(heap, segment->first, arena);
}

/* Leaves the segment as one unlisted block. */
static void segment_unlink(Heap *heap, Segment *segment)
{
    for (Block *block = segment->first; block; block = block->next) {
        freelist_remove(list_of(block), block);
        recount(block, block_use(block), USE_UNMAPPED);
    }
    while (segment->first->next)
        block_absorb_next(heap, segment->first);
    ring_remove(&segment->whole.idle);
    count_unmapped(segment->account, -segment->size);
    segment->account->padding -= segment->padding;
    segment->account->lent -= segment->is_lent * segment->size;
    segment->is_lent = false;
    LIST_UNLINK(segment->account->segments, segment);
    segment->account = NULL;
}

HeapStatus segment_add(Heap *heap, Segment *segment, Arena *arena, bool untouched)
{
    if (arena->kind == ARENA_TRANSIT ||
        (arena->kind == ARENA_UNMAPPED && segment->size % HEAP_PAGE))
        return HEAP_REFUSED;
    if (!nodes_reserve(heap, 1) ||
        (arena->kind == ARENA_UNMAPPED &&
         !(segment->pages = heap->allocate(segment->size / HEAP_PAGE, sizeof *segment->pages))))
        return HEAP_NO_HOST_MEMORY;
    segment->serial = heap->next_serial++;
    segment->whole = (Extent){.size = segment->size,
                              .idle_at = segment->size,
                              .segment = segment->pages ? NULL : segment};
    segment->first = node_new(heap);
    *segment->first = (Block){
        .size = segment->size,
        .serial = segment->serial,
        .segment = segment,
        .born = untouched ? HEAP_NEVER : heap->now,
        .freed_at = untouched ? HEAP_FIRST_EPOCH : heap->now,
    };
    segment_link(heap, segment, arena);
    addresses_add(heap, segment);
    return HEAP_OK;
}

HeapStatus segment_remove(Heap *heap, Segment *segment, const BlockFilter *filter)
{
    if (segment->pages
            ? !range_within(segment, 0, segment->size, &(BlockFilter){.unmapped = true})
            : extent_in_reserve(&segment->whole) || !extent_within(&segment->whole, filter))
        return HEAP_REFUSED;
    segment_unlink(heap, segment);
    addresses_remove(heap, segment);
    node_delete(heap, segment->first);
    heap->deallocate(segment->pages);
    segment->pages = NULL;
    segment->first = NULL;
    segment->whole.segment = NULL;
    return HEAP_OK;
}

HeapStatus segment_move(Heap *heap, Segment *segment, Arena *arena, const BlockFilter *filter)
{
    if (arena->idle_use == USE_UNMAPPED || extent_in_reserve(&segment->whole) ||
        !extent_within(&segment->whole, filter))
        return HEAP_REFUSED;
    segment_unlink(heap, segment);
    segment_link(heap, segment, arena);
    return HEAP_OK;
}
