/* Python's handle on a page of an expandable segment. */
#include "python.h"

static void log_page(const PageObject *self, Action action)
{
    const SegmentObject *owner = self->segment;

    core_log(owner->segment.account, action, owner->segment.address + self->page.offset,
             self->page.size, owner->stream, NULL);
}

static PyObject *page_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *segment, *memory;
    Extent page = {0};

    if (!PyArg_ParseTuple(arguments, "O!kO&O", types.segment, &segment, &page.offset, convert_size,
                          &page.size, &memory))
        return NULL;
    if ((page.offset | page.size) % HEAP_PAGE || page.offset > HEAP_SIZE_MAX)
        return PyErr_Format(PyExc_ValueError, "a page starts and ends on multiples of 2 MiB");
    PageObject *self = (PageObject *)type->tp_alloc(type, 0);
    if (self) {
        self->segment = (SegmentObject *)Py_NewRef(segment);
        self->memory = Py_NewRef(memory);
        self->page = page;
    }
    return (PyObject *)self;
}

static void page_dealloc(PageObject *self)
{
    Py_XDECREF(self->segment);
    Py_XDECREF(self->memory);
    object_free(self);
}

static PyObject *page_add_to(PageObject *self, PyObject *arguments)
{
    ArenaObject *target;
    PageObject *moved = NULL;
    Filter filter = {.reach = REACH_NONE};
    HeapStatus status = HEAP_REFUSED;

    if (!PyArg_ParseTuple(arguments, "O!|O!O&", types.arena, &target, types.page, &moved,
                          convert_filter, &filter))
        return NULL;
    Account *account = &target->owner->core.account;
    runtime_lock();
    if (self->segment->segment.account == account)
        status = page_add(&heap, &self->page, &self->segment->segment, arena_heir(target->arena),
                          moved ? &moved->page : NULL, &filter.blocks);
    if (status == HEAP_OK) {
        Py_INCREF(self);
        if (moved)
            log_page(moved, ACTION_SEGMENT_UNMAP);
        log_page(self, ACTION_SEGMENT_MAP);
        core_count(account, COUNT_DEVICE_ALLOCS, !moved);
    }
    runtime_unlock();
    if (status == HEAP_OK)
        Py_XDECREF(moved);
    return status_to_bool(status);
}

static PyObject *page_take_out(PageObject *self, PyObject *argument)
{
    Filter filter;

    if (!convert_filter(argument, &filter))
        return NULL;
    runtime_lock();
    HeapStatus status = page_remove(&heap, &self->page, &filter.blocks);
    if (status == HEAP_OK) {
        log_page(self, ACTION_SEGMENT_UNMAP);
        core_count(self->segment->segment.account, COUNT_DEVICE_FREES, 1);
    }
    runtime_unlock();
    if (status == HEAP_OK)
        Py_DECREF(self);
    return status_to_bool(status);
}

static PyObject *page_get_in_heap(PageObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(LOAD(self->page.segment) != NULL);
}

static PyMethodDef page_methods[] = {
    {"add_to", (PyCFunction)page_add_to, METH_VARARGS, NULL},
    {"remove", (PyCFunction)page_take_out, METH_O, NULL},
    {NULL},
};

static PyGetSetDef page_properties[] = {{"in_heap", (getter)page_get_in_heap, NULL, NULL, NULL},
                                        {NULL}};

static PyMemberDef page_members[] = {
    {"segment", T_OBJECT, offsetof(PageObject, segment), READONLY, NULL},
    {"offset", T_ULONG, offsetof(PageObject, page.offset), READONLY, NULL},
    {"size", T_ULONG, offsetof(PageObject, page.size), READONLY, NULL},
    {"memory", T_OBJECT, offsetof(PageObject, memory), READONLY, NULL},
    {NULL},
};

static PyType_Slot page_slots[] = {
    {Py_tp_new, page_new},           {Py_tp_dealloc, page_dealloc}, {Py_tp_methods, page_methods},
    {Py_tp_getset, page_properties}, {Py_tp_members, page_members}, {0},
};

PyType_Spec page_spec = {"allocator._core.Page", sizeof(PageObject), 0, FINAL_TYPE, page_slots};
