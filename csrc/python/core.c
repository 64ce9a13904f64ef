/* A pool's part of the heap: its counters and settings. */
#include "python.h"

static PyObject *core_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    CoreObject *parent = NULL;
    int device;
    unsigned int pool_id;

    if (!PyArg_ParseTuple(arguments, "iI|O!", &device, &pool_id, type, &parent))
        return NULL;
    CoreObject *self = (CoreObject *)type->tp_alloc(type, 0);
    if (self) {
        self->parent = Py_XNewRef(parent);
        self->core.device = device;
        self->core.pool_id = pool_id;
        self->core.max_idle = UINT64_MAX;
        account_init(&self->core.account, parent ? &parent->core.account : NULL);
    }
    return (PyObject *)self;
}

static void core_dealloc(CoreObject *self)
{
    runtime_lock();
    account_destroy(&heap, &self->core.account);
    model_destroy(self->core.model);
    runtime_unlock();
    Py_XDECREF(self->parent);
    object_free(self);
}

static PyObject *core_get_unowned(CoreObject *self, PyObject *until_sync)
{
    runtime_lock();
    Arena *arena = core_unowned(&self->core.account, until_sync == Py_True);
    if (arena)
        arena->references++;
    runtime_unlock();
    return arena_wrap(self, arena);
}

static PyObject *core_salvage(CoreObject *self, PyObject *argument)
{
    Account *account = &self->core.account;

    if (!Py_IS_TYPE(argument, types.arena) || ((ArenaObject *)argument)->owner != self)
        return PyErr_Format(PyExc_ValueError, "expected an arena of the same pool");
    runtime_lock();
    Arena *heir = ((ArenaObject *)argument)->arena;
    for (Segment *segment = account->segments; segment && account->lost_blocks;
         segment = segment->next) {
        for (Block *block = segment->first; block;) {
            if (block->state != BLOCK_LOST) {
                block = block->next;
                continue;
            }
            Block *before = block->prev; /* outlives a merge, unlike the block itself */
            heap_redirect(&heap, block, heir);
            core_return(block);
            block = before ? before : segment->first;
        }
    }
    runtime_unlock();
    Py_RETURN_NONE;
}

/* Returns the peak since the window last began, and what the new window begins with. */
static PyObject *core_restart_window(CoreObject *self, PyObject *reset_peaks)
{
    Totals *totals = &self->core.account.totals;

    runtime_lock();
    Totals before = *totals;
    totals->window_peak = totals->bytes[USE_ALLOCATED];
    if (reset_peaks == Py_True) {
        totals->peak_allocated = totals->bytes[USE_ALLOCATED];
        totals->peak_reserved = heap_reserved(totals);
    }
    runtime_unlock();
    return Py_BuildValue("kkk", before.window_peak, before.bytes[USE_ALLOCATED], before.served);
}

static PyObject *core_forget_sizes(CoreObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    memset(self->core.account.seen_sizes, 0, sizeof self->core.account.seen_sizes);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *core_start_over(CoreObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    self->core.account.peak_demand = self->core.start_over_below = 0;
    model_empty(self->core.model);
    runtime_unlock();
    return core_forget_sizes(self, NULL);
}

static PyObject *core_changes(CoreObject *self, PyObject *argument)
{
    uint64_t size;

    if (!convert_size(argument, &size))
        return NULL;
    runtime_lock();
    bool is_new_size = heap_is_new_size(&self->core.account, heap_round(size));
    bool is_new_peak = heap_is_new_peak(&self->core.account, heap_round(size));
    runtime_unlock();
    return Py_BuildValue("NN", PyBool_FromLong(is_new_size), PyBool_FromLong(is_new_peak));
}

static PyObject *core_note_change(CoreObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    heap_note_change(&heap, &self->core.account);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *core_limit_waste(CoreObject *self, PyObject *arguments)
{
    Waste waste;

    if (!PyArg_ParseTuple(arguments, "kkkk", &waste.least, &waste.ratio, &waste.most, &waste.room))
        return NULL;
    runtime_lock();
    self->core.account.waste = waste;
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *core_add_count(CoreObject *self, PyObject *arguments)
{
    unsigned int counter;
    uint64_t amount = 1;

    if (!PyArg_ParseTuple(arguments, "I|k", &counter, &amount))
        return NULL;
    if (counter >= COUNTERS)
        return PyErr_Format(PyExc_ValueError, "no counter is numbered %u", counter);
    runtime_lock();
    core_count(&self->core.account, counter, amount);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *core_check(CoreObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    const char *complaint = heap_check(&self->core.account);
    runtime_unlock();
    if (complaint)
        return PyErr_Format(PyExc_AssertionError, "the heap is corrupt: %s", complaint);
    Py_RETURN_NONE;
}

static PyObject *core_get_reserved(CoreObject *self, void *without_cache)
{
    runtime_lock();
    Totals totals = core_totals(&self->core);
    runtime_unlock();
    return PyLong_FromUnsignedLong(heap_reserved(&totals) -
                                   (without_cache ? totals.bytes[USE_CACHED] : 0));
}

static PyObject *core_get_total(CoreObject *self, void *offset)
{
    runtime_lock();
    Totals totals = core_totals(&self->core);
    runtime_unlock();
    return PyLong_FromUnsignedLong(*(uint64_t *)((char *)&totals + (size_t)offset));
}

static PyObject *core_get_figure(CoreObject *self, void *offset)
{
    runtime_lock();
    uint64_t figure = *(uint64_t *)((char *)&self->core + (size_t)offset);
    runtime_unlock();
    return PyLong_FromUnsignedLong(figure);
}

static int core_set_figure(CoreObject *self, PyObject *value, void *offset)
{
    uint64_t figure;

    if (!PyArg_Parse(value, "k", &figure))
        return -1;
    runtime_lock();
    *(uint64_t *)((char *)&self->core + (size_t)offset) = figure;
    runtime_unlock();
    return 0;
}

static PyObject *core_get_floor(CoreObject *self, void *UNUSED(closure))
{
    runtime_lock();
    uint64_t floor = model_bytes(self->core.model);
    runtime_unlock();
    return PyLong_FromUnsignedLong(floor);
}

static PyObject *core_get_paused(CoreObject *self, void *UNUSED(closure))
{
    return PyBool_FromLong(LOAD(self->core.account.paused_parent) != NULL);
}

static PyObject *core_get_paused_bytes(CoreObject *self, void *UNUSED(closure))
{
    runtime_lock();
    uint64_t bytes = core_paused_bytes(&self->core);
    runtime_unlock();
    return PyLong_FromUnsignedLong(bytes);
}

static PyObject *core_pause(CoreObject *self, PyObject *paused)
{
    runtime_lock();
    core_set_paused(&self->core, paused == Py_True);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *core_set_reserve(CoreObject *self, PyObject *arguments)
{
    Range addresses;

    if (!PyArg_ParseTuple(arguments, "kk", &addresses.offset, &addresses.size))
        return NULL;
    runtime_lock();
    account_set_reserve(&self->core.account, addresses);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyMethodDef core_methods[] = {
    {"unowned", (PyCFunction)core_get_unowned, METH_O, NULL},
    {"salvage", (PyCFunction)core_salvage, METH_O, NULL},
    {"restart_window", (PyCFunction)core_restart_window, METH_O, NULL},
    {"forget_sizes", (PyCFunction)core_forget_sizes, METH_NOARGS, NULL},
    {"start_over", (PyCFunction)core_start_over, METH_NOARGS, NULL},
    {"changes", (PyCFunction)core_changes, METH_O, NULL},
    {"note_change", (PyCFunction)core_note_change, METH_NOARGS, NULL},
    {"limit_waste", (PyCFunction)core_limit_waste, METH_VARARGS, NULL},
    {"count", (PyCFunction)core_add_count, METH_VARARGS, NULL},
    {"set_reserve", (PyCFunction)core_set_reserve, METH_VARARGS, NULL},
    {"set_paused", (PyCFunction)core_pause, METH_O, NULL},
    {"check", (PyCFunction)core_check, METH_NOARGS, NULL},
    {NULL},
};

#define TOTAL(name, field) \
    {name, (getter)core_get_total, NULL, NULL, (void *)offsetof(Totals, field)}
#define FIGURE(name, field, set) \
    {name, (getter)core_get_figure, (setter)set, NULL, (void *)offsetof(PoolCore, field)}

static PyGetSetDef core_properties[] = {
    FIGURE("reserve", account.reserve, NULL),
    FIGURE("served", account.totals.served, NULL),
    FIGURE("lost_blocks", account.lost_blocks, NULL),
    FIGURE("changed_at", account.changed_at, NULL),
    FIGURE("peak_demand", account.peak_demand, NULL),
    FIGURE("misses", counts[COUNT_MISSES], NULL),
    FIGURE("padding", account.padding, NULL),
    FIGURE("start_over_below", start_over_below, core_set_figure),
    FIGURE("red_zones", red_zones, core_set_figure),
    FIGURE("max_idle", max_idle, core_set_figure),
    FIGURE("look_again_in", look_again_in, core_set_figure),
    TOTAL("allocated", bytes[USE_ALLOCATED]),
    TOTAL("cached", bytes[USE_CACHED]),
    TOTAL("pending", bytes[USE_PENDING]),
    TOTAL("idle", idle),
    {"floor", (getter)core_get_floor, NULL, NULL, NULL},
    {"paused", (getter)core_get_paused, NULL, NULL, NULL},
    {"paused_bytes", (getter)core_get_paused_bytes, NULL, NULL, NULL},
    {"reserved", (getter)core_get_reserved, NULL, NULL, NULL},
    {"in_use", (getter)core_get_reserved, NULL, NULL, "without the cache"},
    {NULL},
};

static PyMemberDef core_members[] = {
    {"pool_id", T_UINT, offsetof(CoreObject, core.pool_id), READONLY, NULL},
    {NULL},
};

static PyType_Slot core_slots[] = {
    {Py_tp_new, core_new},           {Py_tp_dealloc, core_dealloc}, {Py_tp_methods, core_methods},
    {Py_tp_getset, core_properties}, {Py_tp_members, core_members}, {0},
};

PyType_Spec core_spec = {"allocator._core.PoolCore", sizeof(CoreObject), 0, FINAL_TYPE, core_slots};
