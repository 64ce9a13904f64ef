/* Drives the heap alone with random operations and failing host allocations, checking it after
 * each. Then corrupts it in several ways, to show that the checker notices.
 *
 * Usage: fuzz SEED ROUNDS
 */
#include "../../csrc/heap/freelist.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { ACCOUNTS = 2, ARENAS = 4, SEGMENTS = 12, PAGES = 40, BLOCKS = 200, STEPS = 2000 };

#define EXPECT(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

static uint64_t random_state;
static long host_allocations;
static bool host_is_flaky;

static Heap heap;
static Account total, accounts[ACCOUNTS];
static Arena *arenas[ACCOUNTS][ARENAS];
static Segment segments[SEGMENTS];
static Extent pages[PAGES];
static Block *blocks[BLOCKS];
static long pages_moved, pages_removed, fits_with_gaps;

static Epoch passed;

static const BlockFilter EVERYTHING = {.admits = heap_admits_all, .unmapped = true};

static uint64_t below(uint64_t bound)
{
    random_state = random_state * UINT64_C(6364136223846793005) + 1442695040888963407;
    return (random_state >> 16) % bound;
}

static void *allocate(size_t count, size_t size)
{
    if (host_is_flaky && below(3) == 0)
        return NULL;
    host_allocations++;
    return calloc(count, size);
}

static void deallocate(void *memory)
{
    host_allocations -= memory != NULL;
    free(memory);
}

static uint64_t any_size(void)
{
    return 1 + below(UINT64_C(1) << (below(20) ? 9 + below(14) : 46));
}

static bool has_passed(const BlockFilter *filter, const Block *block)
{
    return block->freed_at <= passed || (filter->in_use && block->born > passed);
}

static BlockFilter any_filter(Arena *own)
{
    passed = below(2) ? heap.now - below(2) : below(heap.now + 1);
    return (BlockFilter){.own = own,
                         .admits = below(8) ? has_passed : NULL,
                         .unmapped = below(2),
                         .in_use = below(2)};
}

static void take(Arena *arena, Block **slot)
{
    uint64_t size = any_size();

    if (*slot)
        return;
    Block *block = *slot = heap_take(&heap, arena, below(2), size, below(2));
    for (Block **other = blocks; block && other < blocks + BLOCKS; other++)
        EXPECT(!*other || other == slot || (*other)->segment != block->segment ||
               block_address(*other) >= block_address(block) + size ||
               block_address(*other) + (*other)->size <= block_address(block));
}

static void take_at(Arena *arena, Segment *segment, uint64_t offset, Block **slot)
{
    const Block *there = heap_block_at(segment, offset);
    uint64_t size = any_size();
    bool fits = there && there->state == BLOCK_FREE && there->arena == arena &&
                offset + heap_round(size) <= there->offset + there->size;

    BlockFilter own = {.own = arena};
    HeapStatus status = heap_take_at(&heap, arena, segment, offset, size, &own, slot);
    EXPECT(status == HEAP_NO_HOST_MEMORY || fits == (status == HEAP_OK));
    EXPECT(!*slot || ((*slot)->segment == segment && (*slot)->offset == offset));
}

/* The rest of the block stays in the arena that it was in. */
static void take_over(Arena *arena, Arena *from, Block **slot)
{
    uint64_t size = any_size();
    Block *block = heap_best_fit(from, below(2), size);

    if (block && from->idle_use == USE_CACHED && below(2)) {
        heap_move(&heap, block, arena);
    } else if (block && from->idle_use == arena->idle_use) {
        Epoch born = MIN(block->born, heap.now + 2);
        *slot = heap_take_from(&heap, arena, block, size);
        EXPECT(!*slot || (*slot == block && block->arena == arena && block->born <= born));
    }
}

static void replace(Arena **slot, Arena **heirs)
{
    Arena *fresh = arena_new(&heap, (*slot)->account, below(3), NULL, 0);

    if (fresh) {
        arena_retire(&heap, *slot, heirs[below(2)]);
        arena_release(&heap, *slot);
        *slot = fresh;
    }
}

static void add_segment(Segment *segment, Arena *arena)
{
    bool expandable = below(2);
    uint64_t size = expandable ? (1 + below(24)) * HEAP_PAGE : 16 * heap_round(any_size());

    /* They often overlap, as they do where one pool is the backing of another. */
    *segment =
        (Segment){.address = (1 + below(20)) * 8 * HEAP_PAGE, .size = size, .size_class = below(2)};
    segment_add(&heap, segment, expandable ? arena->account->holes : arena, below(2));
}

static HeapStatus map(Extent *page, Segment *segment, Arena *arena, Extent *moved,
                      const BlockFilter *filter)
{
    heap_assign(&heap, segment, (Range){page->offset, page->size}, segment->account->transit,
                &(BlockFilter){.unmapped = true});
    return page_add(&heap, page, segment, arena, moved, filter);
}

static HeapStatus unmap(Segment *segment, Range range)
{
    BlockFilter unmapped = {.own = segment->account->transit, .unmapped = true};
    return heap_assign(&heap, segment, range, segment->account->holes, &unmapped);
}

static void add_page(Extent *page, Segment *segment, Arena *arena, const BlockFilter *filter)
{
    Extent *moved = &pages[below(PAGES)];
    uint64_t reserved = heap_reserved(&total.totals);

    if (!moved->segment || moved->segment->account != segment->account)
        moved = NULL;
    bool movable = !moved || extent_within(moved, filter);
    *page = (Extent){.offset = below(segment->size / HEAP_PAGE) * HEAP_PAGE,
                     .size = moved ? moved->size : (1 + below(3)) * HEAP_PAGE};
    bool added = map(page, segment, arena, moved, filter) == HEAP_OK;

    EXPECT(added == (page->segment != NULL) && (movable || !added));
    EXPECT(!moved || added == !moved->segment);
    EXPECT(heap_reserved(&total.totals) == reserved + (added && !moved ? page->size : 0));
    pages_moved += added && moved;
}

static const Block *walk_to(const Segment *segment, uint64_t offset)
{
    const Block *block = segment->first;

    while (block && block->offset + block->size <= offset)
        block = block->next;
    return block;
}

static bool is_shorter(Run run, void *size)
{
    return run.size < *(uint64_t *)size;
}

static void find(Arena *arena, const BlockFilter *filter)
{
    bool thorough = below(2);
    Want want = {heap_round(any_size()), below(2), .effort = thorough ? SIZE_MAX : below(4)};
    BlockFilter mapped = *filter;
    Account *account = arena->account;
    Fit fit = heap_find(account, &want, filter);
    uint64_t end = fit.offset + want.size, lacking = 0;

    mapped.unmapped = false;
    bool none = heap_visit_runs(account, want.size_class, filter, is_shorter, &want.size);
    bool all_lack = heap_visit_runs(account, want.size_class, &mapped, is_shorter, &want.size);
    EXPECT(fit.first ? !none : none || !thorough);
    if (!fit.first)
        return;
    Segment *segment = fit.first->segment;
    EXPECT(fit.first == walk_to(segment, fit.offset) && end <= segment->size);
    for (uint64_t page = fit.offset / HEAP_PAGE; segment->pages && page * HEAP_PAGE < end; page++)
        lacking += segment->pages[page].extent ? 0 : HEAP_PAGE;
    EXPECT(fit.unmapped == lacking && (all_lack || !thorough || !lacking));
    HeapStatus status = heap_assign(&heap, segment, (Range){fit.offset, want.size}, arena, filter);
    EXPECT(status == HEAP_NO_HOST_MEMORY || (status == HEAP_REFUSED) == (lacking > 0));
    fits_with_gaps += lacking > 0;
}

static bool add_size(IdleExtent idle, void *sum)
{
    EXPECT(idle.freed_at <= heap.now);
    *(uint64_t *)sum += idle.extent->size;
    return true;
}

static uint64_t size_if_idle(const Extent *extent, Account *account, const BlockFilter *filter)
{
    bool idle = extent_within(extent, filter) && extent->cached == extent->idle_at;
    return idle && extent->segment->account == account ? extent->size : 0;
}

static void list_idle(Account *account, const BlockFilter *filter)
{
    uint64_t expected = 0, some = 0, all = 0;

    for (int i = 0; i < SEGMENTS; i++)
        expected += size_if_idle(&segments[i].whole, account, filter);
    for (int i = 0; i < PAGES; i++)
        expected += size_if_idle(&pages[i], account, filter);
    heap_visit_idle(account, filter, below(3), add_size, &some);
    heap_visit_idle(account, filter, SIZE_MAX, add_size, &all);
    EXPECT(some <= expected && all == expected);
}

static void add_address(Block *block, uint64_t address, void *sum)
{
    EXPECT(block == walk_to(block->segment, address - block->segment->address));
    *(uint64_t *)sum += address * (block->segment - segments + 1);
}

static int compare_addresses(const void *a, const void *b)
{
    return (*(uint64_t *)a > *(uint64_t *)b) - (*(uint64_t *)a < *(uint64_t *)b);
}

static void look_up_addresses(void)
{
    uint64_t addresses[8], expected = 0, found = 0;
    size_t count = below(9);

    for (size_t i = 0; i < count; i++) {
        const Segment *near = &segments[below(SEGMENTS)];
        uint64_t address =
            near->address + (below(2) ? below(near->size + 1) : near->size) - below(2);
        for (int j = 0; j < SEGMENTS; j++)
            if (segments[j].account && address - segments[j].address < segments[j].size)
                expected += address * (j + 1);
        addresses[i] = address;
    }
    qsort(addresses, count, sizeof *addresses, compare_addresses);
    heap_visit_addresses(&heap, addresses, count, add_address, &found);
    EXPECT(found == expected);
}

/* Paused, an account's frees must not reach its parent, and nothing may be lost on the way back. */
static void free_while_paused(Block **block)
{
    Account *account = (*block)->segment->account;
    uint64_t others = heap_reserved(&total.totals) - heap_reserved(&account->totals), idle = 0;

    account_set_paused(account, true);
    heap_free(&heap, *block);
    *block = NULL;
    heap_visit_idle(account, &EVERYTHING, SIZE_MAX, add_size, &idle);
    EXPECT(heap_reserved(&total.totals) == others && !idle);
    account_set_paused(account, false);
}

static void step(void)
{
    Arena **own = arenas[below(ACCOUNTS)], *arena = own[below(ARENAS)];
    Segment *segment = &segments[below(SEGMENTS)];
    Extent *page = &pages[below(PAGES)];
    Block **block = &blocks[below(BLOCKS)];
    BlockFilter filter = any_filter(arena);
    uint64_t operation = below(32), offset = below(segment->size + HEAP_UNIT);
    bool is_own = segment->account == arena->account;

    EXPECT(!segment->account || heap_block_at(segment, offset) == walk_to(segment, offset));
    if (operation < 6) {
        take(arena, block);
    } else if (operation == 6 && *block) {
        free_while_paused(block);
    } else if (operation < 12 && *block) {
        heap_free(&heap, *block);
        *block = NULL;
    } else if (operation == 12 && *block) {
        heap_defer(&heap, *block, BLOCK_PENDING + below(3));
    } else if (operation == 13 && !segment->account) {
        add_segment(segment, arena);
    } else if (operation == 14) {
        below(2) ? segment_remove(&heap, segment, &filter)
                 : segment_move(&heap, segment, arena, &filter);
    } else if (operation == 15) {
        find(arena, &filter);
    } else if (operation == 16 && is_own) {
        Range range = {heap_round(offset), heap_round(any_size())};
        heap_assign(&heap, segment, range, arena, &filter);
    } else if (operation == 17) {
        replace(&own[2 + below(ARENAS - 2)], own);
    } else if (operation == 18) {
        heap.now++;
        account_set_reserve(arena->account, (Range){segment->address, below(2) * offset});
    } else if (operation == 19) {
        list_idle(arena->account, &filter);
        look_up_addresses();
    } else if (operation == 20) {
        pages_removed += page_remove(&heap, page, &filter) == HEAP_OK;
    } else if (operation == 21 && segment->pages) {
        unmap(segment, (Range){offset - offset % HEAP_PAGE, (1 + below(3)) * HEAP_PAGE});
    } else if (operation == 22 && is_own && !*block) {
        take_at(arena, segment, heap_round(offset), block);
    } else if (operation == 23 && !*block) {
        take_over(arena, own[below(ARENAS)], block);
    } else if (operation > 23 && is_own && segment->pages && !page->segment) {
        add_page(page, segment, arena, &filter);
    }
}

static void check_all(void)
{
    uint64_t reserved = 0, idle = 0;

    for (Account *account = accounts; account < accounts + ACCOUNTS; account++) {
        const char *complaint = heap_check(account);
        Census census = {0};
        if (complaint)
            fprintf(stderr, "%s\n", complaint);
        EXPECT(!complaint);
        heap_census(account, &census);
        EXPECT(census.fragmented_bytes <= account->totals.bytes[USE_CACHED]);
        reserved += heap_reserved(&account->totals);
        idle += account->totals.idle;
    }
    EXPECT(idle == total.totals.idle);
    EXPECT(reserved == heap_reserved(&total.totals) && reserved <= total.totals.peak_reserved);
}

static void set_up(void)
{
    heap_init(&heap, allocate, deallocate);
    total = (Account){0};
    for (int i = 0; i < ACCOUNTS; i++) {
        accounts[i] = (Account){0};
        account_init(&accounts[i], &total);
        accounts[i].waste = (Waste){any_size(), 1 + below(4), any_size(), any_size()};
        for (int j = 0; j < ARENAS; j++)
            arenas[i][j] = arena_new(&heap, &accounts[i], ARENA_STREAM, NULL, 0);
        for (ArenaKind kind = ARENA_UNMAPPED; kind <= ARENA_TRANSIT; kind++) {
            Arena *only = arena_new(&heap, &accounts[i], kind, NULL, 0);
            EXPECT(arena_new(&heap, &accounts[i], kind, NULL, 0) == only);
            arena_release(&heap, only);
            arena_release(&heap, only);
        }
    }
}

static void tear_down(void)
{
    for (int i = 0; i < ACCOUNTS; i++)
        account_set_reserve(&accounts[i], (Range){0});
    for (int i = 0; i < BLOCKS; blocks[i++] = NULL)
        if (blocks[i])
            heap_free(&heap, blocks[i]);
    for (int i = 0; i < ACCOUNTS; i++)
        for (int j = 2; j < ARENAS; j++)
            arena_retire(&heap, arenas[i][j], arenas[i][0]);
    for (Extent *page = pages; page < pages + PAGES; page++)
        EXPECT(!page->segment || page_remove(&heap, page, &EVERYTHING) == HEAP_OK);
    for (Segment *segment = segments; segment < segments + SEGMENTS; segment++) {
        if (segment->pages)
            EXPECT(unmap(segment, (Range){0, segment->size}) == HEAP_OK);
        EXPECT(!segment->account || segment_remove(&heap, segment, &EVERYTHING) == HEAP_OK);
    }
    for (int i = 0; i < ACCOUNTS; i++) {
        for (int j = 0; j < ARENAS; j++)
            arena_release(&heap, arenas[i][j]);
        account_destroy(&heap, &accounts[i]);
    }
    heap_destroy(&heap);
    EXPECT(host_allocations == 0 && heap_reserved(&total.totals) == 0);
}

#define EXPECT_NOTICED(place, wrong) \
    do { \
        __typeof__(place) right = (place); \
        (place) = (wrong); \
        EXPECT(heap_check(accounts)); \
        (place) = right; \
        EXPECT(!heap_check(accounts)); \
    } while (0)

static void corrupt(void)
{
    Arena *arena = arenas[0][0];

    segments[0] = (Segment){.size = 1 << 20};
    segment_add(&heap, segments, arena, false);
    Block *used = blocks[0] = heap_take(&heap, arena, CLASS_SMALL, 1000, false);
    Block *rest = used->next;

    EXPECT_NOTICED(used->size, 512);
    EXPECT_NOTICED(used->requested, 1);
    EXPECT_NOTICED(used->state, BLOCK_FREE);
    EXPECT_NOTICED(used->arena, arenas[1][0]);
    EXPECT_NOTICED(rest->offset, 512);
    rest->graphs++;
    EXPECT(heap_check(accounts));
    rest->graphs--;
    EXPECT_NOTICED(rest->prev, NULL);
    EXPECT_NOTICED(rest->serial, 99);
    EXPECT_NOTICED(rest->child[LESSER], used);
    EXPECT_NOTICED(rest->arena, arenas[0][2]);
    EXPECT_NOTICED(arena->lists->heads[bin_of(rest->size)], NULL);
    EXPECT_NOTICED(arena->lists->occupied[0], 1);
    EXPECT_NOTICED(arena->lists->occupied_words, 0);
    EXPECT_NOTICED(segments[0].whole.cached, 0);
    EXPECT_NOTICED(arena->lists->stocked.next, NULL);
    EXPECT_NOTICED(accounts[0].totals.idle, 512);
    EXPECT_NOTICED(accounts[0].totals.bytes[USE_PENDING], 512);
    EXPECT_NOTICED(accounts[0].totals.live_blocks, 2);
    EXPECT_NOTICED(accounts[0].totals.peak_reserved, 0);
}

static void corrupt_pages(void)
{
    segments[0] = (Segment){.size = 4 * HEAP_PAGE};
    segment_add(&heap, segments, accounts[0].holes, true);
    pages[0] = (Extent){.offset = HEAP_PAGE, .size = 2 * HEAP_PAGE};
    EXPECT(map(pages, segments, arenas[0][0], NULL, NULL) == HEAP_OK);

    EXPECT_NOTICED(pages[0].cached, HEAP_PAGE);
    EXPECT_NOTICED(pages[0].size, 3 * HEAP_PAGE);
    EXPECT_NOTICED(pages[0].segment, segments + 1);
    EXPECT_NOTICED(pages[0].idle.next, NULL);
    EXPECT_NOTICED(segments[0].pages[2].extent, NULL);
}

static bool complains(const char *expected)
{
    const char *complaint = heap_check(accounts);
    return complaint && strcmp(complaint, expected) == 0;
}

static void corrupt_order(uint64_t size)
{
    Arena *arena = arenas[0][0];

    segments[0] = (Segment){.size = 4 * size};
    segment_add(&heap, segments, arena, false);
    for (int i = 0; i < 4; i++)
        blocks[i] = heap_take(&heap, arena, CLASS_SMALL, size, false);
    Block *first = heap_free(&heap, blocks[0]), *second = heap_free(&heap, blocks[2]);
    blocks[0] = blocks[2] = NULL;
    EXPECT(heap_best_fit(arena, CLASS_SMALL, size) == first);

    /* The two change places, and in a treap then sides, with every link sound. */
    Block *top = first->child[0] || first->child[1] ? first : second;
    Block *under = top == first ? second : first, **root = top->link;
    bool side = top->child[1], in_treap = bin_of(size) >= ONE_SIZE_BINS;
    top->child[side] = NULL;
    tree_attach(root, under);
    tree_attach(&under->child[side], top);
    EXPECT(complains(in_treap ? "a bin is out of balance" : "a heap is out of order"));
    under->child[side] = NULL;
    tree_attach(root, top);
    if (in_treap) {
        tree_attach(&top->child[!side], under);
        EXPECT(complains("a bin is out of order"));
        top->child[!side] = NULL;
    }
    tree_attach(&top->child[side], under);
    EXPECT(!heap_check(accounts));
}

int main(int count, char **arguments)
{
    EXPECT(count == 3);
    random_state = strtoull(arguments[1], NULL, 10);
    for (long round = atol(arguments[2]); round > 0; round--) {
        set_up();
        host_is_flaky = round % 2;
        for (int i = 0; i < STEPS; i++) {
            step();
            check_all();
        }
        host_is_flaky = false;
        tear_down();
    }
    EXPECT(pages_moved && pages_removed && fits_with_gaps);
    set_up();
    corrupt_pages();
    tear_down();
    set_up();
    corrupt();
    tear_down();
    for (uint64_t size = HEAP_UNIT; size <= HEAP_SMALL_MAX; size *= ONE_SIZE_BINS) {
        set_up();
        corrupt_order(size);
        tear_down();
    }
    puts("sound");
    return 0;
}
