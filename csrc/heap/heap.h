/* Placement: which bytes of which segment serve a request. No Python, no CUDA, no locking.
 *
 * A segment is a range of device addresses, tiled by blocks. A free block belongs to one arena,
 * and only that arena's requests find it: an arena is the free memory of one stream, of one graph,
 * or of nobody. Neighbours merge only within an arena. An account holds segments and arenas and
 * counts their bytes; it is one pool on one device.
 *
 * An extent is what the driver can take back by itself: a whole segment, or one page of an
 * expandable segment. It is idle when all of it is cache, unless it is part of its account's
 * reserve, which never leaves.
 *
 * The heap knows nothing of streams. It stamps each block with the epochs at which its use began
 * and ended, and moves memory between arenas only if the caller's `BlockFilter` admits it.
 *
 * Freeing never allocates. Whatever may allocate does so first, so a failure changes nothing.
 */
#ifndef ALLOCATOR_HEAP_H
#define ALLOCATOR_HEAP_H

#include "ring.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define HEAP_UNIT UINT64_C(512)
#define HEAP_SMALL_MAX (UINT64_C(1) << 20)
#define HEAP_PAGE (UINT64_C(1) << 21) /* pages start and end on multiples of this */
#define HEAP_SIZE_MAX (UINT64_C(1) << 62)
#define HEAP_FIRST_EPOCH 1 /* before any work */
#define HEAP_NEVER UINT64_MAX
#define HEAP_MAX_GRAPHS ((1 << 21) - 1)
#define HEAP_SEEN_BITS 16

typedef uint64_t Epoch;
typedef struct Block Block;
typedef struct Segment Segment;
typedef struct Arena Arena;
typedef struct Account Account;
typedef struct FreeList FreeList;

typedef enum { CLASS_SMALL, CLASS_LARGE, CLASS_COUNT } SizeClass;

/* What a byte counts as. All but USE_UNMAPPED add up to the reserved bytes. */
typedef enum { USE_ALLOCATED, USE_CACHED, USE_PENDING, USE_GRAPH, USE_UNMAPPED, USE_COUNT } Use;

typedef enum {
    BLOCK_FREE,
    BLOCK_ALLOCATED,
    BLOCK_PENDING, /* deferred: dropped, but a stream may still use it */
    BLOCK_HELD,    /* deferred: dropped, but a graph may still use it */
    BLOCK_LOST,    /* deferred, but the record of why is gone; counts as pending */
} BlockState;

typedef enum {
    ARENA_STREAM,   /* a stream's cache */
    ARENA_UNOWNED,  /* cache that a stream or a graph left behind */
    ARENA_GRAPH,    /* free memory that is set aside for a graph */
    ARENA_UNMAPPED, /* addresses with no memory behind them */
    ARENA_TRANSIT,  /* addresses that are about to be mapped, or wait to be unmapped */
} ArenaKind;

struct Block {
    /* The alignment keeps a block within two cache lines. The fields that a search and a merge read
     * come first. */
    _Alignas(32) uint64_t size;
    uint64_t offset;
    uint32_t serial; /* the segment's, copied here to order blocks without a cache miss */
    uint8_t state;
    bool exported : 1;    /* Set by the caller. A merge keeps it, and a new use clears it. */
    bool modelled : 1;    /* Set by the caller. A new use clears it. */
    uint32_t graphs : 21; /* The caller's count of the graphs that list the block; 0 if free. */
    Arena *arena;
    union {
        struct {
            Block *child[2], **link;
        }; /* free: its place in a free list */
        struct {
            uint64_t requested;
            void *stack, *streams;
        }; /* allocated or deferred: the pointers are the caller's, and start as NULL */
    };
    Segment *segment;
    Block *prev, *next;
    /* The epoch at which its last use began. A merge keeps the earliest `born` of the parts, and
     * the latest `freed_at`. */
    Epoch born;
    union {
        Epoch freed_at;
        void *maker; /* the caller's field, while the block is allocated */
    };
};
_Static_assert(sizeof(Block) <= 96, "a block's bookkeeping must stay small");

typedef struct {
    uint64_t offset, size;
    uint64_t cached;
    uint64_t idle_at; /* It is idle when `cached` is this: its size, or HEAP_NEVER in a reserve. */
    Segment *segment; /* NULL while it is not in the heap */
    Link idle;
} Extent;

struct Segment {
    uint64_t address, size;
    uint64_t padding; /* the bytes beyond what its first request needed */
    Account *account;
    struct {
        Extent *extent;
        Block *hint; /* a block that lay there, perhaps stale; see `heap_block_at` */
    } *pages;        /* indexed by offset / HEAP_PAGE; NULL unless the segment is expandable */
    uint32_t serial;
    uint8_t size_class;
    bool is_lent; /* Set by the caller, who also adds the size to the account's `lent`. */
    Extent whole; /* the only extent of a segment that is not expandable */
    Block *first;
    Segment *prev, *next;
    Segment *child[2]; /* in the heap's tree by address */
    uint64_t subtree_end;
};

struct Arena {
    FreeList *lists;  /* one per size class; NULL once retired */
    Arena *successor; /* once retired: where its blocks go when they are freed */
    Account *account;
    size_t references; /* held by its creator, its account, busy blocks and predecessors */
    Arena *prev, *next;
    uint8_t kind;
    uint8_t idle_use; /* what its free blocks count as */
    /* Set by the caller to the arena that keeps this one's crossed blocks. That arena points to
     * itself, which limits its merging; see `block_merges`. */
    Arena *crossed;
    /* The heap leaves the remaining fields to the caller. */
    struct Stream *stream;
    uint64_t capture;
    Arena *model;            /* its twin in the model of CuPy's pool */
    uint64_t largest_small;  /* the size of its largest small block that has crossed */
    Epoch overwritten_until; /* the latest free of a crossed block that the model has reused */
};

typedef struct {
    uint64_t bytes[USE_COUNT];
    uint64_t idle; /* in idle extents */
    uint64_t requested;
    uint64_t live_blocks, served;
    uint64_t peak_allocated, window_peak, peak_reserved;
} Totals;

/* A small array pins all of a large segment. So a request with `limit_waste` may decline a segment,
 * depending on the rest that it would leave:
 * - A rest of up to `least` bytes is always tolerated.
 * - A request that is a change declines a rest of `ratio` times its size.
 * - It also declines a rest over `most`, if the segment is idle or a few times its size. So does a
 *   request soon after a change, if it is within `room` and the pool can therefore grow instead. */
typedef struct {
    uint64_t least, ratio, most, room;
} Waste;

struct Account {
    Totals totals;
    /* The parent counts these bytes too, so its peaks are true joint ones. */
    Account *parent;
    Account *paused_parent; /* keeps `parent` while the account is paused */
    /* The bytes in the reserve, which is of the large class but serves small requests too. */
    uint64_t reserve;
    Waste waste;
    Epoch changed_at;       /* when the last change came, such as a new large size or peak */
    uint64_t changed_after; /* `totals.served` at that change */
    /* The most bytes allocated at once, to within a thousandth. Resetting the stats leaves it
     * alone. */
    uint64_t peak_demand;
    uint64_t padding; /* the sum of its segments' padding */
    uint64_t lent;    /* the bytes of segments that streams have shared */
    uint64_t lost_blocks;
    Segment *segments;
    Arena *arenas;
    Arena *holes, *transit; /* the one arena of each unmapped kind, if it has been made */
    /* Members join these rings as soon as they qualify. To spare the hot path, they leave only when
     * a search finds that they no longer do. */
    Link stocked[CLASS_COUNT]; /* free lists that hold cache */
    Link idle_extents;
    uint64_t last_large; /* the size of the last large request */
    uint64_t seen_sizes[(1 << HEAP_SEEN_BITS) / 64];
};

typedef struct {
    void *(*allocate)(size_t count, size_t size); /* zeroed, like calloc */
    void (*deallocate)(void *);
    Block *spare_blocks;
    size_t spare_count;
    struct Slab *slabs;
    Segment *by_address;
    uint32_t next_serial;
    Epoch now;
} Heap;

/* Which free blocks an operation may touch. */
typedef struct BlockFilter {
    const Arena *own, *also; /* All free blocks of these arenas are admitted. Either may be NULL. */
    /* Decides about the cache of all other arenas. If it is NULL, none of that is admitted. */
    bool (*admits)(const struct BlockFilter *, const Block *);
    bool unmapped; /* Admits addresses with no memory behind them. */
    bool in_use;   /* Admitted blocks may still be in use, so a new use keeps their stamps. */
} BlockFilter;

/* Adjacent free blocks, all admitted by some filter. */
typedef struct {
    Block *first;
    uint64_t size;
} Run;

/* A request, as a search across arenas sees it. */
typedef struct {
    uint64_t size;
    SizeClass size_class;
    bool limit_waste; /* as for `heap_take` */
    size_t effort;    /* how many arenas to look at, and how many blocks each way in each */
    bool any_will_do;
    const struct Stream *owner; /* If it is set, only this stream's arenas are searched. */
} Want;

typedef struct {
    Block *first; /* NULL if there is no fit */
    uint64_t offset;
    uint64_t unmapped; /* the bytes that would have to be mapped */
} Fit;

typedef struct {
    uint64_t offset, size;
} Range;

typedef struct {
    Extent *extent;
    Epoch born, freed_at;
} IdleExtent;

typedef struct {
    uint64_t segments; /* an expandable one counts once for each mapped stretch */
    uint64_t fragments, fragmented_bytes;
    uint64_t free_blocks, largest_free;
} Census;

typedef enum { HEAP_OK, HEAP_REFUSED, HEAP_NO_HOST_MEMORY } HeapStatus;

static inline uint64_t heap_round(uint64_t size)
{
    return (size + HEAP_UNIT - 1) & ~(HEAP_UNIT - 1);
}

static inline SizeClass heap_class_of(uint64_t size)
{
    return size <= HEAP_SMALL_MAX ? CLASS_SMALL : CLASS_LARGE;
}

static inline uint64_t heap_reserved(const Totals *totals)
{
    const uint64_t *bytes = totals->bytes;
    return bytes[USE_ALLOCATED] + bytes[USE_CACHED] + bytes[USE_PENDING] + bytes[USE_GRAPH];
}

static inline uint64_t block_address(const Block *block)
{
    return block->segment->address + block->offset;
}

/* A prefetch reads nothing, so the node may be NULL, or no longer a block. */
static inline void block_prefetch(const Block *node)
{
    if (node) {
        __builtin_prefetch(node);
        __builtin_prefetch((const char *)(node + 1) - 1);
    }
}

static inline bool block_is_mapped(const Block *block)
{
    return block->arena->idle_use != USE_UNMAPPED;
}

/* Returns the whole pages of an unmapped block that the bytes from `start` to `end` touch. */
static inline Range pages_under(const Block *hole, uint64_t start, uint64_t end)
{
    start = start > hole->offset ? start - start % HEAP_PAGE : hole->offset;
    end = end < hole->offset + hole->size ? end + -end % HEAP_PAGE : hole->offset + hole->size;
    return (Range){start, end - start};
}

/* Returns the arena that freed blocks go to: this one, or its last successor if it is retired. */
static inline Arena *arena_heir(Arena *arena)
{
    while (UNLIKELY(arena->successor))
        arena = arena->successor;
    return arena;
}

/* Blocks (blocks.c) */

/* Allocates 1 to HEAP_SIZE_MAX bytes from the best fit: the least (size, segment serial, offset),
 * split exactly. Returns NULL if nothing fits, the arena is retired, the host is out of memory, or
 * `limit_waste` is set and the account's `waste` rules the fit out. */
Block *heap_take(Heap *, Arena *, SizeClass, uint64_t requested, bool limit_waste);

/* Allocates from the start of the given free block, whose arena must have the same `idle_use` as
 * this one. The block keeps its `born`, as it would under a filter with `in_use`. */
Block *heap_take_from(Heap *, Arena *, Block *, uint64_t requested);

/* Allocates at a chosen offset. It is refused if the filter does not admit those bytes, or if the
 * filter has `unmapped` set. */
HeapStatus heap_take_at(Heap *, Arena *, Segment *, uint64_t offset, uint64_t requested,
                        const BlockFilter *, Block **);

/* Returns the block that `heap_take` would split, ignoring waste, or NULL. It may reshape a bin. */
Block *heap_best_fit(const Arena *, SizeClass, uint64_t requested);

/* These say whether serving a rounded size would count as a change, and so move `changed_at`. */
bool heap_is_new_size(const Account *, uint64_t size);
bool heap_is_new_peak(const Account *, uint64_t size);

/* Records a change that only the caller can see. */
void heap_note_change(Heap *, Account *);

/* Frees an allocated or deferred block into its arena, or that arena's successor. Returns the free
 * block that now contains it. */
Block *heap_free(Heap *, Block *);

/* Takes an allocated block out of use without making it free, or changes why one is deferred. */
void heap_defer(Heap *, Block *, BlockState);

/* Sends a busy block to another arena of its account when it is freed. */
void heap_redirect(Heap *, Block *, Arena *);

/* Gives a cached block to another arena of its account, and clears its `exported`. */
void heap_move(Heap *, Block *, Arena *);

/* Life cycles (owners.c) */

void heap_init(Heap *, void *(*allocate)(size_t, size_t), void (*deallocate)(void *));
void heap_destroy(Heap *);

/* An account must be zeroed before `account_init`, and have no segments at `account_destroy`. */
void account_init(Account *, Account *parent);
void account_destroy(Heap *, Account *);

/* Returns a reference for `arena_release` to drop, or NULL if the host is out of memory. An account
 * has only one arena of each unmapped kind, so callers share those. */
Arena *arena_new(Heap *, Account *, ArenaKind, struct Stream *, uint64_t capture);
void arena_release(Heap *, Arena *);

/* Says whether an arena has no block, free or busy. The arena must be live, and its creator must
 * have released it. */
bool arena_is_empty(const Arena *);

/* Calls `visit` for each free block of a live arena. `visit` must leave the block where it is. */
void arena_visit_free(const Arena *, void (*visit)(const Block *, void *), void *context);

/* Hands all that a live arena has, or will get back, to another live arena of its account. */
void arena_retire(Heap *, Arena *, Arena *successor);

/* Adds the caller's segment, with address, size and class set, as one free block of the arena. It
 * counts as freed just now, unless it is `untouched`. Adding it to `holes` makes it expandable. */
HeapStatus segment_add(Heap *, Segment *, Arena *, bool untouched);

/* Both are refused unless the filter admits the whole segment. An expandable segment never moves,
 * and can be removed only once it has no pages. */
HeapStatus segment_remove(Heap *, Segment *, const BlockFilter *);
HeapStatus segment_move(Heap *, Segment *, Arena *, const BlockFilter *);

/* Runs of free memory across arenas (runs.c) */

/* Use this as a filter's `admits` to admit all cache. */
bool heap_admits_all(const BlockFilter *, const Block *);

/* Calls `visit` for every maximal run in the class, in no promised order. If `visit` returns false,
 * it stops and returns false. */
bool heap_visit_runs(const Account *, SizeClass, const BlockFilter *, bool (*visit)(Run, void *),
                     void *context);

/* Gives a range of a segment to an arena of its account. It is refused unless the filter admits the
 * range, and the range is all mapped or all unmapped, to match the arena. */
HeapStatus heap_assign(Heap *, Segment *, Range, Arena *, const BlockFilter *);

/* Adds the account's figures to the census. Costs a walk over its free blocks. */
void heap_census(const Account *, Census *);

/* Searches (search.c) */

/* Returns the block that holds the offset, or NULL. In an expandable segment it starts from a hint
 * that an earlier call left, and takes amortised constant time. */
Block *heap_block_at(const Segment *, uint64_t offset);

/* Finds admitted addresses for a request, across arenas. It prefers the fewest missing pages, and
 * then the best fit. With unlimited effort it finds a fit if there is one. */
Fit heap_find(Account *, const Want *, const BlockFilter *);

/* Returns the best of the arenas' best fits if that is a whole segment, and otherwise NULL. It is
 * far quicker than `heap_find`. */
Block *heap_find_segment(const Account *, const Want *, const BlockFilter *);

/* Addresses (addresses.c) */

/* Calls `visit` for each of the addresses, with each block of any account that holds it. The calls
 * for one block are consecutive. `visit` must leave every block where it is. */
void heap_visit_addresses(const Heap *, const uint64_t *ascending, size_t count,
                          void (*visit)(Block *, uint64_t address, void *), void *context);

bool heap_has_address(const Heap *, uint64_t address);

/* Calls `visit` for every block of every account. `visit` must leave every block where it is. */
void heap_visit_blocks(const Heap *, void (*visit)(Block *, void *), void *context);

/* Extents (extents.c) */

/* Returns the extent with the earliest `born` and latest `freed_at` of its free blocks. */
IdleExtent extent_describe(Extent *);

bool extent_within(const Extent *, const BlockFilter *);

/* Returns the segment's next extent by address, or NULL. With no `previous`, returns the first. */
Extent *extent_after(Segment *, const Extent *previous);

/* Adds the caller's page, with offset and size set, over addresses in transit. If it is a second
 * mapping of the page `moved`, it replaces that page and takes its stamps. That is refused unless
 * the filter admits `moved`. */
HeapStatus page_add(Heap *, Extent *page, Segment *, Arena *, Extent *moved, const BlockFilter *);

/* Removes a page, leaving its addresses in transit. It is refused unless the filter admits them. */
HeapStatus page_remove(Heap *, Extent *page, const BlockFilter *);

/* Calls `visit` for each idle extent that the filter admits. It gives up once the filter has
 * rejected `effort` of them, and the next call goes on from there. If `visit` returns false, it
 * stops and returns false. */
bool heap_visit_idle(Account *, const BlockFilter *, size_t effort,
                     bool (*visit)(IdleExtent, void *), void *context);

/* Calls `visit` for each extent that the filter admits, or for all if the filter is NULL, even in a
 * reserve or a paused account. It costs a walk over the account's addresses. */
bool heap_visit_extents(Account *, const BlockFilter *, bool (*visit)(IdleExtent, void *),
                        void *context);

/* Makes the extents that start in these addresses the account's whole reserve. */
void account_set_reserve(Account *, Range addresses);

/* Pausing (pausing.c) */

/* A paused account keeps its blocks, which may be freed, but its parent does not count them and it
 * lists no idle extents. The caller must take no block from it. */
void account_set_paused(Account *, bool paused);

/* Says whether anything may yet read the block. A graph may keep state even in its free blocks. */
bool block_has_contents(const Block *);

/* Checking (check.c) */

/* Returns NULL if every invariant of the account holds, else the first that does not. */
const char *heap_check(const Account *);

#endif
