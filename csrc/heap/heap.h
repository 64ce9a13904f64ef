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

/* What a byte is doing. All but the last add up to the reserved bytes. */
typedef enum { USE_ALLOCATED, USE_CACHED, USE_PENDING, USE_GRAPH, USE_UNMAPPED, USE_COUNT } Use;

typedef enum {
    BLOCK_FREE,
    BLOCK_ALLOCATED,
    BLOCK_PENDING, /* deferred: dropped, but a stream may still use it */
    BLOCK_HELD,    /* deferred: dropped, but a graph may still use it */
    BLOCK_LOST,    /* deferred, and nobody remembers what for; counts as pending */
} BlockState;

typedef enum {
    ARENA_STREAM,   /* a stream's cache */
    ARENA_UNOWNED,  /* cache that a stream or a graph left behind */
    ARENA_GRAPH,    /* idle, but a graph's */
    ARENA_UNMAPPED, /* addresses with no memory behind them */
    ARENA_TRANSIT,  /* addresses that are about to be mapped, or wait to be unmapped */
} ArenaKind;

struct Block {
    /* Aligned never to span three cache lines. What a search and a merge read comes first. */
    _Alignas(32) uint64_t size;
    uint64_t offset;
    uint32_t serial; /* the segment's, copied here to order blocks without a cache miss */
    uint8_t state;
    bool exported : 1;    /* The caller sets it. A merge keeps it, and a new use clears it. */
    bool modelled : 1;    /* The caller sets it, and a new use clears it. */
    uint32_t graphs : 21; /* The caller counts the graphs that list it, which is 0 if it is free. */
    Arena *arena;
    union {
        struct {
            Block *child[2], **link;
        }; /* free: its place in a free list */
        struct {
            uint64_t requested;
            void *stack, *streams;
        }; /* otherwise; the pointers are the caller's, and start as NULL */
    };
    Segment *segment;
    Block *prev, *next;
    Epoch born; /* A merged block has the earliest start of its parts, and the latest end. */
    union {
        Epoch freed_at;
        void *maker; /* This is the caller's while the block is allocated. */
    };
};
_Static_assert(sizeof(Block) <= 96, "a block's bookkeeping must stay small");

typedef struct {
    uint64_t offset, size;
    uint64_t cached;
    uint64_t idle_at; /* the `cached` that makes it idle: its size, or in a reserve HEAP_NEVER */
    Segment *segment; /* NULL while it is not in the heap */
    Link idle;
} Extent;

struct Segment {
    uint64_t address, size;
    uint64_t padding; /* how much more it is than its first request needed */
    Account *account;
    struct {
        Extent *extent;
        Block *hint; /* once a block there; see `heap_block_at` */
    } *pages;        /* by offset over HEAP_PAGE; NULL unless it is expandable */
    uint32_t serial;
    uint8_t size_class;
    bool is_lent; /* The caller sets it, and adds the size to the account's `lent`. */
    Extent whole; /* unless it is expandable */
    Block *first;
    Segment *prev, *next;
    Segment *child[2]; /* in the heap's tree by address */
    uint64_t subtree_end;
};

struct Arena {
    FreeList *lists;  /* one per size class; NULL once retired */
    Arena *successor; /* once retired: where its blocks go when they are freed */
    Account *account;
    size_t references; /* its creator, its account's list, busy blocks and predecessors */
    Arena *prev, *next;
    uint8_t kind;
    uint8_t idle_use; /* what its free blocks count as */
    Arena *crossed;   /* The caller sets it. Where it is the arena itself, few blocks merge. */
    /* The rest are the caller's. */
    struct Stream *stream;
    uint64_t capture;
    Arena *model;
    uint64_t largest_small;
    Epoch overwritten_until;
};

typedef struct {
    uint64_t bytes[USE_COUNT];
    uint64_t idle; /* in idle extents */
    uint64_t requested;
    uint64_t live_blocks, served;
    uint64_t peak_allocated, window_peak, peak_reserved;
} Totals;

/* A small array in a large segment pins all of it. So with `limit_waste`, a request that is a
 * change declines a segment `ratio` times its size. Where the rest of the segment is over `most`,
 * it also declines an idle one, or one a few times its size; and so does one soon after a change,
 * if it is within `room`, and can therefore grow instead. A rest of `least` is always tolerated. */
typedef struct {
    uint64_t least, ratio, most, room;
} Waste;

struct Account {
    Totals totals;
    Account *parent;        /* counts this account's bytes too, which gives true joint peaks */
    Account *paused_parent; /* takes the place of `parent` while it is paused */
    uint64_t reserve;       /* bytes. They are of the large class, and serve small requests too. */
    Waste waste;
    Epoch changed_at;       /* of the last new large size or new `peak_demand` */
    uint64_t changed_after; /* `totals.served` then */
    uint64_t peak_demand; /* the most bytes served at once, to a thousandth; stats never reset it */
    uint64_t padding;     /* the sum of its segments' */
    uint64_t lent;        /* the bytes of segments that streams have shared */
    uint64_t lost_blocks;
    Segment *segments;
    Arena *arenas;
    Arena *holes, *transit; /* the one arena of each unmapped kind, if it has been made */
    /* Members join these rings as soon as they qualify, and leave when a search finds that they no
     * longer do, which spares the hot path. */
    Link stocked[CLASS_COUNT]; /* free lists that hold cache */
    Link idle_extents;
    uint64_t last_large; /* the size served last in that class */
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
    const Arena *own, *also; /* all of theirs; either may be NULL */
    bool (*admits)(const struct BlockFilter *, const Block *); /* for all other cache; or NULL */
    bool unmapped;
    bool in_use; /* What it admits may still be in use, so a new use does not clear its stamps. */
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
    const struct Stream *owner; /* Unless it is NULL, it looks only in this stream's arenas. */
} Want;

typedef struct {
    Block *first; /* NULL if there is no fit */
    uint64_t offset;
    uint64_t unmapped; /* bytes of pages that it lacks */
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

/* It reads nothing, so the node may be NULL, or no longer a block. */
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

/* The whole pages of an unmapped block that the bytes from `start` to `end` touch. */
static inline Range pages_under(const Block *hole, uint64_t start, uint64_t end)
{
    start = start > hole->offset ? start - start % HEAP_PAGE : hole->offset;
    end = end < hole->offset + hole->size ? end + -end % HEAP_PAGE : hole->offset + hole->size;
    return (Range){start, end - start};
}

/* Where the arena's blocks go now: to itself, unless it is retired. */
static inline Arena *arena_heir(Arena *arena)
{
    while (UNLIKELY(arena->successor))
        arena = arena->successor;
    return arena;
}

/* Blocks (blocks.c) */

/* The best fit for 1 to HEAP_SIZE_MAX bytes: the least (size, segment serial, offset), split
 * exactly. NULL if there is none, if the arena is retired, if the host is out of memory, or if
 * `limit_waste` and the fit would pass the account's `waste`. */
Block *heap_take(Heap *, Arena *, SizeClass, uint64_t requested, bool limit_waste);

/* Takes a block from the start of a free block of any arena whose bytes count the same. As for a
 * filter with `in_use`, the block keeps the start of its last use. */
Block *heap_take_from(Heap *, Arena *, Block *, uint64_t requested);

/* Takes a block at a chosen place. It is refused unless the filter admits those bytes, and no
 * holes. */
HeapStatus heap_take_at(Heap *, Arena *, Segment *, uint64_t offset, uint64_t requested,
                        const BlockFilter *, Block **);

/* The block that `heap_take` would split, whatever the waste, or NULL. It may reshape a bin. */
Block *heap_best_fit(const Arena *, SizeClass, uint64_t requested);

/* Says whether serving a rounded size would move `changed_at`, for either reason. */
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

/* Gives a block of cache to another arena of its account, as one that was not exported. */
void heap_move(Heap *, Block *, Arena *);

/* Life cycles (owners.c) */

void heap_init(Heap *, void *(*allocate)(size_t, size_t), void (*deallocate)(void *));
void heap_destroy(Heap *);

/* The account must be zeroed to begin with, and have no segments at the end. */
void account_init(Account *, Account *parent);
void account_destroy(Heap *, Account *);

/* Returns NULL if the host is out of memory. The creator ends with `arena_release`. An account has
 * one arena of each unmapped kind, which all who ask share. */
Arena *arena_new(Heap *, Account *, ArenaKind, struct Stream *, uint64_t capture);
void arena_release(Heap *, Arena *);

/* Says whether a live arena that only its account keeps has no block, free or busy. */
bool arena_is_empty(const Arena *);

/* Calls `visit` for each free block of a live arena, which it must leave where it is. */
void arena_visit_free(const Arena *, void (*visit)(const Block *, void *), void *context);

/* Hands all that a live arena has, or will get back, to another live arena of its account. */
void arena_retire(Heap *, Arena *, Arena *successor);

/* Adds the caller's segment, with address, size and class set, as one free block of the arena.
 * Unless it is `untouched`, it counts as freed just now. In `holes`, it is expandable. */
HeapStatus segment_add(Heap *, Segment *, Arena *, bool untouched);

/* Both are refused unless the filter admits the whole segment. An expandable one never moves, and
 * leaves only once it has no pages. */
HeapStatus segment_remove(Heap *, Segment *, const BlockFilter *);
HeapStatus segment_move(Heap *, Segment *, Arena *, const BlockFilter *);

/* Runs of free memory across arenas (runs.c) */

/* A filter whose `admits` is this takes in all cache. */
bool heap_admits_all(const BlockFilter *, const Block *);

/* Calls `visit` for every longest run in the class, in no promised order. Stops, and returns
 * false, when `visit` does. */
bool heap_visit_runs(const Account *, SizeClass, const BlockFilter *, bool (*visit)(Run, void *),
                     void *context);

/* Gives a range of a segment to an arena of its account. Refused unless the filter admits it, and
 * it is all mapped or all unmapped, as the arena is. */
HeapStatus heap_assign(Heap *, Segment *, Range, Arena *, const BlockFilter *);

/* Adds the account's figures to the census. Costs a walk over its free blocks. */
void heap_census(const Account *, Census *);

/* Searches (search.c) */

/* The block that holds a byte, or NULL. In an expandable segment it starts from a block that an
 * earlier call left as a hint, and takes constant time, amortised. */
Block *heap_block_at(const Segment *, uint64_t offset);

/* Admitted addresses for a request, across arenas: those that lack the fewest pages, and then the
 * best fit. With unlimited effort it finds some if there are any. */
Fit heap_find(Account *, const Want *, const BlockFilter *);

/* The best of the arenas' best fits, if it is a whole segment. It is far quicker. */
Block *heap_find_segment(const Account *, const Want *, const BlockFilter *);

/* Addresses (addresses.c) */

/* Calls `visit` for each block, of any account, that holds one of the addresses. A block's calls
 * come together. `visit` must leave every block where it is. */
void heap_visit_addresses(const Heap *, const uint64_t *ascending, size_t count,
                          void (*visit)(Block *, uint64_t address, void *), void *context);

bool heap_has_address(const Heap *, uint64_t address);

/* Calls `visit` for every block of every account. It must leave each where it is. */
void heap_visit_blocks(const Heap *, void (*visit)(Block *, void *), void *context);

/* Extents (extents.c) */

/* The extent with the stamps of the free blocks that lie in it. */
IdleExtent extent_describe(Extent *);

bool extent_within(const Extent *, const BlockFilter *);

/* The one after `previous` by address, or after NULL the first. */
Extent *extent_after(Segment *, const Extent *previous);

/* Adds the caller's page, with offset and size set, over addresses in transit. If it is a second
 * mapping of the page `moved`, it takes that one's place and stamps, or nothing is done. */
HeapStatus page_add(Heap *, Extent *page, Segment *, Arena *, Extent *moved, const BlockFilter *);

/* Leaves the page's addresses in transit. Refused unless the filter admits them. */
HeapStatus page_remove(Heap *, Extent *page, const BlockFilter *);

/* Calls `visit` for each idle extent that the filter admits. It gives up after `effort` that the
 * filter does not, and the next call goes on from there. Stops, returning false, when `visit` does.
 */
bool heap_visit_idle(Account *, const BlockFilter *, size_t effort,
                     bool (*visit)(IdleExtent, void *), void *context);

/* Visits all that the filter admits, or with no filter for every extent, whatever the
 * account's reserve or pause. It costs a walk over the account's addresses. */
bool heap_visit_extents(Account *, const BlockFilter *, bool (*visit)(IdleExtent, void *),
                        void *context);

/* Makes the extents that start in these addresses the account's whole reserve. */
void account_set_reserve(Account *, Range addresses);

/* Pausing (pausing.c) */

/* A paused account keeps its blocks, which may be freed, but its parent does not count them and it
 * lists no idle extents. The caller must take no block from it. */
void account_set_paused(Account *, bool paused);

/* Says whether anything may yet read the block's bytes. A graph may keep state in any of its own.
 */
bool block_has_contents(const Block *);

/* Checking (check.c) */

/* Returns NULL if every invariant of the account holds, else the first that does not. */
const char *heap_check(const Account *);

#endif
