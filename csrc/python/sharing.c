/* What sharing a block with another process must know about it. */
#include "../runtime/fences.h"
#include "python.h"

typedef struct {
    uint64_t address, segment_address;
    Block *found;
} Search;

static void note_if_in_segment(Block *block, uint64_t UNUSED(address), void *context)
{
    Search *search = context;

    if (block->state == BLOCK_ALLOCATED && block->segment->address == search->segment_address &&
        (!search->found || block->size < search->found->size))
        search->found = block;
}

/* Returns an event that follows the stream's work, or NULL. The stream's handle may be gone, so its
 * newest mark stands for it. It needs the lock. */
static void *event_after(Stream *stream, Fence *fence)
{
    if (stream->kind == KIND_TRACKED || (stream->kind == KIND_EXTERNAL && stream->users)) {
        stream_want(stream, heap.now);
        fence_run(fence);
    }
    size_t marks = queue_length(&stream->marks);
    return marks ? QUEUE_AT(Mark, stream->marks, marks - 1)->event : NULL;
}

/* The caller keeps the block allocated, so it and its uses outlast the lock. */
static PyObject *describe_block(PyObject *UNUSED(module), PyObject *arguments)
{
    Search search = {0};
    Place current;

    if (!PyArg_ParseTuple(arguments, "kkO&", &search.address, &search.segment_address,
                          convert_place, &current) ||
        !require_driver())
        return NULL;
    runtime_lock();
    heap_visit_addresses(&heap, &search.address, 1, note_if_in_segment, &search);
    const Block *block = search.found;
    if (!block) {
        runtime_unlock();
        return PyErr_Format(PyExc_ValueError, "the array's memory has been freed");
    }
    Stream *own = block->arena->kind == ARENA_STREAM ? block->arena->stream : NULL;
    /* An heir began only once the work of the stream that allocated the block was done. */
    if (own &&
        (block->born < own->began ||
         (own->key == current.stream && own->kind != KIND_ENDED && own->device == current.device)))
        own = NULL;
    Fence fence = {.scope = ASK_MARK, .device = device_of(block), .own = own};
    bool is_default = own && own->key <= 0 && own->kind != KIND_ENDED;
    void *event = own && !is_default ? event_after(own, &fence) : NULL;
    long long pool_id = core_of(block->segment->account)->pool_id;
    uint64_t size = block->size;
    Rows uses = {0};
    if (is_default)
        ADD_ROW(&uses, own->device, own->key);
    for (const StreamUse *use = block->streams; use; use = use->next)
        if (use->place.device != HOST) /* A use on HOST is only a guard. */
            ADD_ROW(&uses, use->place.device, use->place.stream);
    runtime_unlock();
    PyObject *streams = rows_to_list(&uses, 2);
    if (streams && !check_driver(fence.error))
        Py_CLEAR(streams);
    return Py_BuildValue("LkkN", pool_id, size, (uint64_t)(uintptr_t)event, streams);
}

PyMethodDef sharing_functions[] = {
    {"describe_block", describe_block, METH_VARARGS, NULL},
    {NULL},
};
