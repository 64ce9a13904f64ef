/* A tool of NVTX's memory API, as one is loaded from NVTX_INJECTION64_PATH. It prints each call. */
#include <assert.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    uint16_t version, size;
} Head;
typedef struct {
    size_t size, address;
} Span;
typedef struct {
    Head head;
    uint32_t reserved, usage, type;
    size_t span_size;
    const Span *span;
    uint32_t category, message_type;
    const char *message;
} Heap;
typedef struct {
    Head head;
    uint32_t type;
    size_t heap, count, span_size;
    const Span *spans;
    size_t *handles;
} Regions;
typedef struct {
    Head head;
    uint32_t type;
    size_t count, pointer_size;
    const size_t *pointers;
} References;
typedef struct {
    uint16_t version, size, module, module_version;
    size_t segments;
    struct {
        size_t id, length;
        void **slots;
    } *segment;
} Module;
typedef struct {
    size_t size;
    int (*get_table)(int module, void ****table, unsigned *length);
} Callbacks;

enum { DOMAIN = 77 };
#define CHECK(it) \
    assert(domain == DOMAIN && it->head.version == 0x102 && it->head.size == sizeof *it)

static size_t create_domain(const char *name)
{
    return DOMAIN;
}

static size_t add_heap(size_t domain, const Heap *heap)
{
    CHECK(heap);
    assert(heap->usage == 1 && heap->type == 1 && heap->span_size == sizeof(Span));
    dprintf(1, "+heap %zu %zu\n", heap->span->address, heap->span->size);
    return ~heap->span->address;
}

static void remove_heap(size_t domain, size_t heap)
{
    dprintf(1, "-heap %zu\n", ~heap);
}

static void add_regions(size_t domain, const Regions *batch)
{
    CHECK(batch);
    assert(batch->type == 1 && batch->count == 1 && batch->span_size == sizeof(Span));
    dprintf(1, "+region %zu %zu %zu\n", batch->spans->address, batch->spans->size, ~batch->heap);
}

static void remove_regions(size_t domain, const References *batch)
{
    CHECK(batch);
    assert(batch->type == 1 && batch->count == 1 && batch->pointer_size == sizeof(size_t));
    dprintf(1, "-region %zu\n", *batch->pointers);
}

int InitializeInjectionNvtx2(const Callbacks *(*get_exports)(uint32_t))
{
    void ***table;
    unsigned length;

    if (!get_exports(1)->get_table(5, &table, &length))
        return 0;
    *table[12] = create_domain;
    return 1;
}

int InitializeInjectionNvtxExtension(Module *module)
{
    if (module->module != 1)
        return 0;
    void **slots = module->segment->slots;
    slots[0] = add_heap, slots[1] = remove_heap, slots[3] = add_regions, slots[5] = remove_regions;
    return 1;
}
