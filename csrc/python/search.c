/* Searches across the arenas of one pool. What they find may be stale as soon as they return. */
#include "python.h"

static PyObject *find_room(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;
    Want want = {0};
    Filter filter;
    Rows gaps = {0};
    uint64_t room_after = 0;

    if (!PyArg_ParseTuple(arguments, "O!O&pkO&", types.core, &owner, convert_size, &want.size,
                          &want.size_class, &want.effort, convert_filter, &filter))
        return NULL;
    runtime_lock();
    Fit fit = heap_find(&owner->core.account, &want, &filter.blocks);
    PyObject *segment = fit.first ? Py_NewRef(SEGMENT_OBJECT(fit.first->segment)) : NULL;
    uint64_t end = fit.offset + want.size;
    for (const Block *block = fit.first; block && block->offset < end; block = block->next) {
        if (block_is_mapped(block))
            continue;
        Range gap = pages_under(block, fit.offset, end);
        ADD_ROW(&gaps, gap.offset, gap.size);
        room_after = block->offset + block->size - gap.offset - gap.size;
    }
    runtime_unlock();
    if (!segment)
        Py_RETURN_NONE;
    return Py_BuildValue("NkNk", segment, fit.offset, rows_to_list(&gaps, 2), room_after);
}

static bool add_run(Run run, void *total)
{
    *(uint64_t *)total += run.size;
    return true;
}

static PyObject *bytes_within(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;
    Filter filter;
    uint64_t total = 0;

    if (!PyArg_ParseTuple(arguments, "O!O&", types.core, &owner, convert_filter, &filter))
        return NULL;
    runtime_lock();
    for (SizeClass size_class = 0; size_class < CLASS_COUNT; size_class++)
        heap_visit_runs(&owner->core.account, size_class, &filter.blocks, add_run, &total);
    runtime_unlock();
    return PyLong_FromUnsignedLong(total);
}

typedef struct {
    PyObject *handle;
    uint64_t address, size, born, freed_at;
} IdleRow;

typedef struct {
    Vector rows;
    uint64_t bytes, goal;
    size_t effort;
    bool failed;
} Listing;

static bool list_extent(IdleExtent idle, void *context)
{
    Listing *listing = context;
    Extent *extent = idle.extent;
    IdleRow *row = vector_push(&listing->rows, sizeof *row);
    void *handle = extent->segment->pages ? (void *)OWNER_OF(PageObject, page, extent)
                                          : SEGMENT_OBJECT(extent->segment);

    if ((listing->failed = !row))
        return false;
    *row = (IdleRow){Py_NewRef(handle), extent->segment->address + extent->offset, extent->size,
                     idle.born, idle.freed_at};
    listing->bytes += extent->size;
    return listing->bytes < listing->goal || listing->rows.count < listing->effort;
}

/* Returns a list of tuples, and consumes the listing. */
static PyObject *listing_to_list(Listing *listing)
{
    PyObject *list = listing->failed ? PyErr_NoMemory() : PyList_New(0);
    for (size_t i = 0; i < listing->rows.count; i++) {
        IdleRow row = ((IdleRow *)listing->rows.items)[i];
        if (list && !list_append_new(list, Py_BuildValue("Okkkk", row.handle, row.address, row.size,
                                                         row.born, row.freed_at)))
            Py_CLEAR(list);
        Py_DECREF(row.handle);
    }
    host_free(listing->rows.items);
    return list;
}

static PyObject *idle_extents(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;
    Filter filter;
    Listing listing = {0};

    if (!PyArg_ParseTuple(arguments, "O!O&kk", types.core, &owner, convert_filter, &filter,
                          &listing.goal, &listing.effort))
        return NULL;
    runtime_lock();
    heap_visit_idle(&owner->core.account, &filter.blocks, listing.effort, list_extent, &listing);
    runtime_unlock();
    return listing_to_list(&listing);
}

static PyObject *all_extents(PyObject *UNUSED(module), PyObject *arguments)
{
    CoreObject *owner;
    Filter filter;
    Listing listing = {.goal = HEAP_NEVER};

    if (!PyArg_ParseTuple(arguments, "O!|O&", types.core, &owner, convert_filter, &filter))
        return NULL;
    const BlockFilter *given = PyTuple_GET_SIZE(arguments) > 1 ? &filter.blocks : NULL;
    runtime_lock();
    heap_visit_extents(&owner->core.account, given, list_extent, &listing);
    runtime_unlock();
    return listing_to_list(&listing);
}

static PyObject *contents(PyObject *UNUSED(module), PyObject *handle)
{
    Rows rows = {0};
    uint64_t start = 0, size = 0;

    if (!Py_IS_TYPE(handle, types.page) && !Py_IS_TYPE(handle, types.segment))
        return PyErr_Format(PyExc_TypeError, "expected a Page or a Segment");
    const Extent *extent = Py_IS_TYPE(handle, types.page)
                               ? &((PageObject *)handle)->page
                               : &((SegmentObject *)handle)->segment.whole;
    uint64_t end = extent->offset + extent->size;
    runtime_lock();
    const Block *block = extent->segment ? heap_block_at(extent->segment, extent->offset) : NULL;
    for (; block && block->offset < end; block = block->next) {
        if (!block_has_contents(block))
            continue;
        start = size ? start : Py_MAX(block->offset, extent->offset);
        size = Py_MIN(block->offset + block->size, end) - start;
        if (start + size == end || !block_has_contents(block->next)) {
            ADD_ROW(&rows, extent->segment->address + start, size);
            size = 0;
        }
    }
    runtime_unlock();
    return rows_to_list(&rows, 2);
}

PyMethodDef search_functions[] = {
    {"find_room", find_room, METH_VARARGS, NULL},
    {"bytes_within", bytes_within, METH_VARARGS, NULL},
    {"all_extents", all_extents, METH_VARARGS, NULL},
    {"contents", contents, METH_O, NULL},
    {"idle_extents", idle_extents, METH_VARARGS, NULL},
    {NULL},
};
