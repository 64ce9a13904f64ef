/* Python's handle on an account: its counters, and searches across its arenas. */
#include "core.h"

static PyObject *account_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *parent, *owner;
    int device;
    unsigned int pool_id;

    if (!PyArg_ParseTuple(arguments, "iIOO", &device, &pool_id, &parent, &owner))
        return NULL;
    if (parent != Py_None && !Py_IS_TYPE(parent, type))
        return PyErr_Format(PyExc_TypeError, "an account's parent is an Account or None");
    AccountObject *self = (AccountObject *)type->tp_alloc(type, 0);
    if (self) {
        self->parent = Py_NewRef(parent);
        self->owner = Py_NewRef(owner);
        self->device = device;
        self->pool_id = pool_id;
        self->max_cache = UINT64_MAX;
        account_init(&self->account,
                     parent == Py_None ? NULL : &((AccountObject *)parent)->account);
    }
    return (PyObject *)self;
}

static void account_dealloc(AccountObject *self)
{
    core_lock();
    account_destroy(&core.heap, &self->account);
    core_unlock();
    Py_DECREF(self->parent);
    Py_DECREF(self->owner);
    object_free(self);
}

/* Breaks the cycle with the owner, which the collector cannot see. Only an empty account can. */
static PyObject *account_disown(AccountObject *self, PyObject *UNUSED(nothing))
{
    core_lock();
    PyObject *owner = self->account.segments ? NULL : self->owner;
    if (owner)
        self->owner = Py_NewRef(Py_None);
    core_unlock();
    Py_XDECREF(owner);
    return PyBool_FromLong(owner != NULL);
}

static PyObject *account_best_run(AccountObject *self, PyObject *arguments)
{
    uint64_t size;
    int large;
    Reach reach;

    if (!PyArg_ParseTuple(arguments, "O&pO&", convert_size, &size, &large, convert_reach, &reach))
        return NULL;
    int token = core_lock_for_listing();
    Run run = heap_best_run(&core.heap, &self->account, large, size, &reach);
    PyObject *result = !run.first ? Py_NewRef(Py_None)
                                  : Py_BuildValue("OKK", SEGMENT_OBJECT(run.first->segment),
                                                  (unsigned long long)run.first->offset,
                                                  (unsigned long long)run.size);
    core_unlock_after_listing(token);
    return result;
}

static bool add_run(Run run, void *total)
{
    *(uint64_t *)total += run.size;
    return true;
}

static PyObject *account_bytes_within(AccountObject *self, PyObject *argument)
{
    Reach reach;
    uint64_t total = 0;

    if (!convert_reach(argument, &reach))
        return NULL;
    core_lock();
    for (SizeClass size_class = 0; size_class < CLASS_COUNT; size_class++)
        heap_visit_runs(&core.heap, &self->account, size_class, &reach, add_run, &total);
    core_unlock();
    return PyLong_FromUnsignedLongLong(total);
}

static PyObject *account_idle_segments(AccountObject *self, PyObject *argument)
{
    Reach reach;
    PyObject *idle = convert_reach(argument, &reach) ? PyList_New(0) : NULL;

    core_lock();
    for (Segment *segment = self->account.segments; idle && segment; segment = segment->next)
        if (segment->cached == segment->size && segment_within(&core.heap, segment, &reach) &&
            PyList_Append(idle, (PyObject *)SEGMENT_OBJECT(segment)) < 0)
            Py_CLEAR(idle);
    core_unlock();
    return idle;
}

static PyObject *account_salvage(AccountObject *self, PyObject *arguments)
{
    ArenaObject *heir;

    if (!PyArg_ParseTuple(arguments, "O!", core.arena_type, &heir))
        return NULL;
    if (heir->account != self)
        return PyErr_Format(PyExc_ValueError, "that arena is another account's");
    core_lock();
    for (Segment *segment = self->account.segments; segment && self->account.stranded_blocks;
         segment = segment->next) {
        for (Block *block = segment->first; block;) {
            if (block->state != BLOCK_STRANDED) {
                block = block->next;
                continue;
            }
            Block *before = block->prev; /* outlives a merge, unlike the block itself */
            heap_redirect(&core.heap, block, heir->arena);
            block_return(block);
            block = before ? before : segment->first;
        }
    }
    core_unlock();
    Py_RETURN_NONE;
}

/* Returns the peak since the window last began, and what the new window begins with. */
static PyObject *account_restart_window(AccountObject *self, PyObject *reset_peaks)
{
    Totals *totals = &self->account.totals;

    core_lock();
    unsigned long long peak = totals->window_peak, allocated = totals->bytes[USE_ALLOCATED];
    unsigned long long served = totals->served;
    totals->window_peak = allocated;
    if (reset_peaks == Py_True) {
        totals->peak_allocated = allocated;
        totals->peak_reserved = heap_reserved(totals);
    }
    core_unlock();
    return Py_BuildValue("KKK", peak, allocated, served);
}

static PyObject *account_forget_sizes(AccountObject *self, PyObject *UNUSED(nothing))
{
    core_lock();
    memset(self->account.seen_sizes, 0, sizeof self->account.seen_sizes);
    core_unlock();
    Py_RETURN_NONE;
}

static PyObject *account_check(AccountObject *self, PyObject *UNUSED(nothing))
{
    core_lock();
    const char *complaint = heap_check(&self->account);
    core_unlock();
    if (complaint)
        return PyErr_Format(PyExc_AssertionError, "the heap is corrupt: %s", complaint);
    Py_RETURN_NONE;
}

static PyObject *account_get_reserved(AccountObject *self, void *UNUSED(closure))
{
    core_lock();
    uint64_t reserved = heap_reserved(&self->account.totals);
    core_unlock();
    return PyLong_FromUnsignedLongLong(reserved);
}

static PyObject *account_get_in_use(AccountObject *self, void *UNUSED(closure))
{
    core_lock();
    uint64_t in_use = heap_reserved(&self->account.totals) - self->account.totals.bytes[USE_CACHED];
    core_unlock();
    return PyLong_FromUnsignedLongLong(in_use);
}

static PyMethodDef account_methods[] = {
    {"best_run", (PyCFunction)account_best_run, METH_VARARGS, NULL},
    {"bytes_within", (PyCFunction)account_bytes_within, METH_O, NULL},
    {"idle_segments", (PyCFunction)account_idle_segments, METH_O, NULL},
    {"salvage", (PyCFunction)account_salvage, METH_VARARGS, NULL},
    {"restart_window", (PyCFunction)account_restart_window, METH_O, NULL},
    {"forget_sizes", (PyCFunction)account_forget_sizes, METH_NOARGS, NULL},
    {"disown", (PyCFunction)account_disown, METH_NOARGS, NULL},
    {"check", (PyCFunction)account_check, METH_NOARGS, NULL},
    {NULL},
};

static PyGetSetDef account_properties[] = {
    {"reserved", (getter)account_get_reserved, NULL, NULL, NULL},
    {"in_use", (getter)account_get_in_use, NULL, NULL, NULL},
    {NULL},
};

#define COUNTER(name, field, flags) {name, T_ULONGLONG, offsetof(AccountObject, field), flags, NULL}

static PyMemberDef account_members[] = {
    COUNTER("allocated", account.totals.bytes[USE_ALLOCATED], READONLY),
    COUNTER("cached", account.totals.bytes[USE_CACHED], READONLY),
    COUNTER("pending", account.totals.bytes[USE_PENDING], READONLY),
    COUNTER("served", account.totals.served, READONLY),
    COUNTER("stranded_blocks", account.stranded_blocks, READONLY),
    COUNTER("novel_at", account.novel_at, 0),
    COUNTER("peak_demand", account.peak_demand, 0),
    COUNTER("max_waste", account.max_waste, 0),
    COUNTER("max_cache", max_cache, 0),
    {"overdue", T_BOOL, offsetof(AccountObject, overdue), 0, NULL},
    {NULL},
};

static PyType_Slot account_slots[] = {
    {Py_tp_new, account_new},         {Py_tp_dealloc, account_dealloc},
    {Py_tp_methods, account_methods}, {Py_tp_getset, account_properties},
    {Py_tp_members, account_members}, {0},
};

PyType_Spec account_spec = {"allocator._core.Account", sizeof(AccountObject), 0, FINAL_TYPE,
                            account_slots};
