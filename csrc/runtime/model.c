#include "model.h"
#include "table.h"

enum { POWERS = 64 };

static Heap models = {.allocate = host_allocate, .deallocate = host_free};
static Table twins; /* the model's block for each real one */

static const BlockFilter ANY = {.admits = heap_admits_all};

struct Model {
    Account account;
    Arena *nobodys;
    Vector unpinned[POWERS]; /* the epochs of the free pinned buffers of each size, ascending */
    uint64_t pinned_bytes;
    bool has_lost_buffers;
};

static bool exists(Model **model)
{
    if (!*model && (*model = host_allocate(1, sizeof **model)))
        account_init(&(*model)->account, NULL);
    return *model;
}

static Arena *arena_of(Model **model, Arena *real)
{
    if (!real->model && exists(model)) {
        real->model = arena_new(&models, &(*model)->account, ARENA_STREAM, NULL, 0);
        arena_release(&models, real->model); /* The account keeps it. */
    }
    return real->model;
}

static bool add_chunk(Arena *arena, uint64_t size)
{
    Segment *chunk = host_allocate(1, sizeof *chunk);

    if (chunk)
        *chunk = (Segment){.size = size, .padding = -size % HEAP_PAGE, .size_class = CLASS_LARGE};
    if (chunk && segment_add(&models, chunk, arena, true) == HEAP_OK)
        return true;
    host_free(chunk);
    return false;
}

void model_take(Model **model, Block *block)
{
    Arena *real = block->arena, *arena = arena_of(model, real);
    Block *twin = arena ? heap_take(&models, arena, CLASS_LARGE, block->size, false) : NULL;

    if (twin)
        real->overwritten_until = MAX(real->overwritten_until, twin->freed_at);
    else if (arena && add_chunk(arena, block->size))
        twin = heap_take(&models, arena, CLASS_LARGE, block->size, false);
    if (twin && !(block->modelled = table_add(&twins, (uintptr_t)block, twin)))
        heap_free(&models, twin);
}

void model_free(const Block *block)
{
    Block *twin = table_remove(&twins, (uintptr_t)block);
    Epoch dropped_at = block->state == BLOCK_ALLOCATED ? heap.now : block->freed_at;

    models.now = block->arena->crossed == block->arena ? dropped_at : 0;
    heap_free(&models, twin);
}

const Block *model_fit(const Arena *arena, uint64_t size)
{
    return arena->model ? heap_best_fit(arena->model, CLASS_LARGE, size) : NULL;
}

static int power_of(uint64_t size)
{
    return POWERS - __builtin_clzll(heap_round(size) - 1);
}

uint64_t model_pinned_size(uint64_t size)
{
    return UINT64_C(1) << power_of(size);
}

uint64_t model_bytes_after_pin(const Model *model, uint64_t size)
{
    bool has_one = model && model->unpinned[power_of(size)].count;
    return model_bytes(model) + (has_one ? 0 : model_pinned_size(size));
}

void model_pin(Model **model, uint64_t size)
{
    if (!exists(model))
        return;
    Vector *unpinned = &(*model)->unpinned[power_of(size)];
    if (unpinned->count)
        unpinned->count--;
    else
        (*model)->pinned_bytes += model_pinned_size(size);
}

void model_unpin(Model *model, uint64_t size, Epoch epoch)
{
    Epoch *slot = model ? vector_push(&model->unpinned[power_of(size)], sizeof *slot) : NULL;

    if (slot)
        *slot = epoch;
    else if (model)
        model->has_lost_buffers = true;
}

bool model_reuses_pinned(const Model *model, const Block *dropped, uint64_t size)
{
    int power = power_of(dropped->requested);
    const Epoch *epochs = model->unpinned[power].items;
    size_t count = model->unpinned[power].count, low = 0;

    count -= count && power == power_of(size);
    for (size_t high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (epochs[middle] < dropped->freed_at)
            low = middle + 1;
        else
            high = middle;
    }
    return !model->has_lost_buffers && (low == count || epochs[low] != dropped->freed_at);
}

uint64_t model_bytes(const Model *model)
{
    if (!model)
        return 0;
    return heap_reserved(&model->account.totals) + model->account.padding + model->pinned_bytes;
}

void model_disown(Arena *real)
{
    Model *model = real->model ? OWNER_OF(Model, account, real->model->account) : NULL;

    if (model && model->nobodys)
        arena_retire(&models, real->model, model->nobodys);
    else if (model)
        model->nobodys = real->model;
}

void model_empty(Model *model)
{
    for (Segment *chunk = model ? model->account.segments : NULL, *next; chunk; chunk = next) {
        next = chunk->next;
        if (segment_remove(&models, chunk, &ANY) == HEAP_OK)
            host_free(chunk);
    }
    for (int power = 0; model && power < POWERS; power++) {
        model->pinned_bytes -= MIN(model->pinned_bytes, model->unpinned[power].count << power);
        vector_clear(&model->unpinned[power]);
    }
}

void model_destroy(Model *model)
{
    model_empty(model);
    if (model)
        account_destroy(&models, &model->account);
    host_free(model);
}
