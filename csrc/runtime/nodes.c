#include "nodes.h"

#include <stdlib.h>
#include <string.h>

enum { WORD = 8, BATCH_WORDS = 4096, LOWEST_ADDRESS = 4096, LISTED_PER_NEW_NODE = 256 };
enum { INVALID_VALUE = 1, ALIGNMENT = 256 /* of every block */ };
/* CUgraphNodeType. The other types up to NODE_LAST_KNOWN hold no address that could be ours. */
enum { NODE_KERNEL, NODE_COPY, NODE_FILL, NODE_CHILD = 4, NODE_LAST_KNOWN = 11 };
enum { EXTRA_END, EXTRA_BUFFER, EXTRA_BUFFER_SIZE };

/* CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D and CUDA_MEMSET_NODE_PARAMS */

typedef struct {
    void *function;
    unsigned shape[7];
    void **arguments, **extra;
    void *kernel, *context;
} KernelNode;

typedef struct {
    struct {
        size_t position[4];
        int memory_type;
        uint64_t host, device, array, reserved, pitch, height;
    } ends[2];
    size_t extent[3];
} CopyNode;

typedef struct {
    uint64_t address, pitch;
    unsigned value, element_size;
    size_t width, height;
} FillNode;

typedef struct Layout {
    void *handle;
    Vector sizes; /* of the kernel's parameters */
    struct Layout *next;
} Layout;

static bool allocated(NodeReader *reader, const void *memory)
{
    reader->out_of_memory |= !memory;
    return memory;
}

static void add_address(NodeReader *reader, Vector *list, uint64_t address)
{
    uint64_t *slot;

    if (address >= LOWEST_ADDRESS && allocated(reader, slot = vector_push(list, WORD)))
        *slot = address;
}

static uint64_t word_at(const void *bytes, size_t index)
{
    uint64_t word;

    memcpy(&word, (const char *)bytes + index * WORD, WORD);
    return word;
}

/* Says whether the argument is a pointer, an element count, a shape and strides, as CuPy passes an
 * array. */
static bool is_strided_array(const void *argument, size_t size)
{
    uint64_t elements = 1;

    if (!size || size % (2 * WORD))
        return false;
    for (size_t axis = 0; axis < size / (2 * WORD) - 1; axis++)
        elements *= word_at(argument, 2 + axis);
    return elements && elements == word_at(argument, 1);
}

static void read_argument(NodeReader *reader, const void *argument, size_t size)
{
    bool is_array = is_strided_array(argument, size);

    for (size_t i = 0; i < size / WORD; i++) {
        uint64_t word = word_at(argument, i);
        add_address(reader, &reader->words, word);
        if (word && !is_array && word % ALIGNMENT == 0)
            add_address(reader, &reader->ends, word - 1);
    }
}

/* Returns the sizes of the kernel's parameters, or NULL if they cannot be had. */
static const Layout *layout_of(NodeReader *reader, const KernelNode *node)
{
    void *handle = node->function ? node->function : node->kernel;
    ParameterInfo *ask = node->function ? driver.function_parameter : driver.kernel_parameter;
    Layout *layout;
    size_t offset, size, *slot;
    int status;

    if (!reader->layouts)
        reader->layouts = host_allocate(LAYOUT_BUCKETS, sizeof *reader->layouts);
    if (!ask || !allocated(reader, reader->layouts))
        return NULL;
    uint64_t hash = (uintptr_t)handle * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    Layout **bucket = &reader->layouts[hash % LAYOUT_BUCKETS];
    for (layout = *bucket; layout; layout = layout->next)
        if (layout->handle == handle)
            return layout;

    if (!allocated(reader, layout = host_allocate(1, sizeof *layout)))
        return NULL;
    *layout = (Layout){handle, .next = *bucket};
    *bucket = layout;
    while (!(status = ask(handle, layout->sizes.count, &offset, &size)) &&
           allocated(reader, slot = vector_push(&layout->sizes, sizeof *slot)))
        *slot = size;
    return status == INVALID_VALUE ? layout : NULL;
}

static bool read_buffer(NodeReader *reader, void **extra)
{
    const void *buffer = NULL;
    const size_t *size = NULL;

    for (; (uintptr_t)extra[0] != EXTRA_END; extra += 2) {
        if ((uintptr_t)extra[0] == EXTRA_BUFFER)
            buffer = extra[1];
        else if ((uintptr_t)extra[0] == EXTRA_BUFFER_SIZE)
            size = extra[1];
        else
            return false;
    }
    if (buffer && size)
        read_argument(reader, buffer, *size);
    return buffer && size;
}

static bool read_kernel(NodeReader *reader, void *handle)
{
    KernelNode node = {0};

    if (driver.kernel_node(handle, &node))
        return false;
    if (!node.arguments)
        return !node.extra || read_buffer(reader, node.extra);
    const Layout *layout = layout_of(reader, &node);
    for (size_t i = 0; layout && i < layout->sizes.count; i++)
        read_argument(reader, node.arguments[i], ((size_t *)layout->sizes.items)[i]);
    return layout && layout->sizes.count;
}

static bool read_copy(NodeReader *reader, void *handle)
{
    enum { ON_HOST = 1 };
    CopyNode node = {0};

    if (driver.copy_node(handle, &node))
        return false;
    for (int i = 0; i < 2; i++)
        add_address(reader, &reader->words,
                    node.ends[i].memory_type == ON_HOST ? node.ends[i].host : node.ends[i].device);
    return true;
}

static bool read_fill(NodeReader *reader, void *handle)
{
    FillNode node = {0};

    if (driver.fill_node(handle, &node))
        return false;
    add_address(reader, &reader->words, node.address);
    return true;
}

static int compare_words(const void *a, const void *b)
{
    return (word_at(a, 0) > word_at(b, 0)) - (word_at(a, 0) < word_at(b, 0));
}

/* Passes the words so far to `found`. Batches keep the sorting linear in the number of nodes, and
 * each hold of the lock short. */
static void hand_over(NodeReader *reader)
{
    Vector *lists[] = {&reader->words, &reader->ends};

    for (int i = 0; i < 2; i++) {
        if (!lists[i]->count)
            continue;
        qsort(lists[i]->items, lists[i]->count, WORD, compare_words);
        reader->found(lists[i]->items, lists[i]->count, lists[i] == &reader->ends, reader->context);
        lists[i]->count = 0;
    }
}

static bool read_graph(NodeReader *, void *graph, size_t count, size_t *done, void **last);

static bool read_child(NodeReader *reader, void *handle)
{
    void *graph, *last = NULL;
    size_t count = 0, done = 0;

    return !driver.child_graph(handle, &graph) && !driver.graph_nodes(graph, NULL, &count) &&
           read_graph(reader, graph, count, &done, &last);
}

static bool read_node(NodeReader *reader, void *handle)
{
    int type;

    if (driver.node_type(handle, &type))
        return false;
    switch (type) {
    case NODE_KERNEL:
        return read_kernel(reader, handle);
    case NODE_COPY:
        return read_copy(reader, handle);
    case NODE_FILL:
        return read_fill(reader, handle);
    case NODE_CHILD:
        return read_child(reader, handle);
    default:
        return type <= NODE_LAST_KNOWN;
    }
}

/* CUDA does not promise to list nodes in the order of their creation, so reading starts over unless
 * the last node that was read is still in its place. */
static bool read_graph(NodeReader *reader, void *graph, size_t count, size_t *done, void **last)
{
    if (count == *done)
        return true;
    void **nodes = host_allocate(count, sizeof *nodes);
    bool listed = allocated(reader, nodes) && !driver.graph_nodes(graph, nodes, &count) && count;

    if (listed) {
        size_t first = *done && *done <= count && nodes[*done - 1] == *last ? *done : 0;
        for (size_t i = first; i < count; i++) {
            if (!read_node(reader, nodes[i]))
                reader->missed_some = true;
            if (reader->words.count >= BATCH_WORDS)
                hand_over(reader);
        }
        *done = count;
        *last = nodes[count - 1];
    }
    host_free(nodes);
    return listed;
}

bool nodes_read(NodeReader *reader, void *graph, bool thorough)
{
    size_t count = 0;
    bool counted = !driver.graph_nodes(graph, NULL, &count);
    size_t new_nodes = count - reader->nodes_read;

    if (counted && !thorough && new_nodes && new_nodes < count / LISTED_PER_NEW_NODE)
        return false;
    if (!counted || !read_graph(reader, graph, count, &reader->nodes_read, &reader->last_node))
        reader->missed_some = true;
    hand_over(reader);
    reader->missed_some |= reader->out_of_memory;
    return true;
}

void nodes_forget(NodeReader *reader)
{
    for (size_t i = 0; reader->layouts && i < LAYOUT_BUCKETS; i++) {
        for (Layout *layout = reader->layouts[i], *next; layout; layout = next) {
            next = layout->next;
            host_free(layout->sizes.items);
            host_free(layout);
        }
    }
    host_free(reader->layouts);
    reader->layouts = NULL;
    vector_clear(&reader->words);
    vector_clear(&reader->ends);
}
