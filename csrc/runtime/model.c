#include "model.h"
#include "table.h"

static Heap models = {.allocate = host_allocate, .deallocate = host_free};
static Table twins; /* the model's block for each real one */

static const BlockFilter ANY = {.admits = heap_admits_all};

struct Model {
    Account account;
    Arena *nobodys;
};

static Arena *arena_of(Model **model, Arena *real)
{
    if (!*model && (*model = host_allocate(1, sizeof **model)))
        account_init(&(*model)->account, NULL);
    if (!real->model && *model) {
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

uint64_t model_bytes(const Model *model)
{
    return model ? heap_reserved(&model->account.totals) + model->account.padding : 0;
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
}

void model_destroy(Model *model)
{
    model_empty(model);
    if (model)
        account_destroy(&models, &model->account);
    host_free(model);
}
