/* The callable that CuPy calls, and the memory object whose destructor frees. */
#include "clients.h"

static struct {
    bool hooked;   /* a MemoryHook has been entered somewhere */
    bool observed; /* every call goes through the hook callbacks */
    PyObject *on_miss, *on_hooked_malloc, *on_hooked_free, *get_hooks, *pooled_memory_type;
} client;

static bool hooks_active(void)
{
    if (LOAD(client.observed))
        return true;

    PyObject *hooks = PyObject_CallNoArgs(client.get_hooks);
    int active = hooks ? PyObject_IsTrue(hooks) : -1;
    Py_XDECREF(hooks);
    if (active < 0)
        PyErr_Clear();
    return active > 0;
}

/* Allocating */

static PyObject *call_with_pool(PyObject *callback, RoutesObject *pool, PyObject *size)
{
    /* The argument tuple keeps the pool alive during the call. */
    return PyObject_CallFunction(callback, "OO", pool, size);
}

static bool serves(RoutesObject *pool, const Place *place)
{
    return place->device < MAX_DEVICES && LOAD(*routes_account(&pool->routes, place->device)) &&
           !place->capture;
}

static inline PyObject *allocate(RoutesObject *pool, PyObject *request)
{
    Py_ssize_t size = PyLong_CheckExact(request) ? PyLong_AsSsize_t(request) : -1;
    Place place;

    if (UNLIKELY((uint64_t)size > HEAP_SIZE_MAX)) {
        PyErr_Clear(); /* The slow path raises a clearer error. */
    } else if (LIKELY(driver.capture_info)) {
        if (UNLIKELY(!cupy_current_place(&place)))
            return NULL;
        Stack *stack = UNLIKELY(LOAD(records_stacks)) && size ? stack_of_caller() : NULL;
        Block *block = LIKELY(size) ? pool_alloc(&pool->routes, size, &place, true, stack) : NULL;
        if (LIKELY(block) || (!size && serves(pool, &place)))
            return cupy_wrap(block, &place);
    }
    return call_with_pool(client.on_miss, pool, request);
}

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *owner;
    RoutesObject *pool;
} MallocObject;

static bool is_one_size(size_t positional, PyObject *keywords)
{
    if (!keywords || PyTuple_GET_SIZE(keywords) == 0)
        return positional == 1;
    return positional == 0 && PyTuple_GET_SIZE(keywords) == 1 &&
           PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "size") == 0;
}

static PyObject *malloc_call(PyObject *callable, PyObject *const *arguments, size_t count,
                             PyObject *keywords)
{
    if (UNLIKELY(!is_one_size(PyVectorcall_NARGS(count), keywords)))
        return PyErr_Format(PyExc_TypeError, "malloc() takes one argument, the size in bytes");

    RoutesObject *pool = pool_in_context(((MallocObject *)callable)->pool);
    if (UNLIKELY(LOAD(client.hooked)) && hooks_active())
        return call_with_pool(client.on_hooked_malloc, pool, arguments[0]);
    return allocate(pool, arguments[0]);
}

static bool require_cupy(void)
{
    return cupy_memory_type || PyErr_Format(PyExc_RuntimeError, "CuPy has not been bound");
}

static PyObject *malloc_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *owner, *pool;

    if (!PyArg_ParseTuple(arguments, "OO!", &owner, types.routes, &pool) || !require_cupy())
        return NULL;
    MallocObject *self = (MallocObject *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = malloc_call;
        self->owner = Py_NewRef(owner);
        self->pool = (RoutesObject *)Py_NewRef(pool);
    }
    return (PyObject *)self;
}

static int malloc_traverse(MallocObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->owner);
    Py_VISIT(self->pool);
    return 0;
}

static void malloc_dealloc(MallocObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->pool);
    object_free(self);
}

static PyObject *malloc_get_name(PyObject *UNUSED(self), void *UNUSED(closure))
{
    return PyUnicode_FromString("malloc");
}

static PyMemberDef malloc_members[] = {
    {"__self__", T_OBJECT, offsetof(MallocObject, owner), READONLY, NULL},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(MallocObject, vectorcall), READONLY, NULL},
    {NULL},
};

static PyGetSetDef malloc_properties[] = {{"__name__", malloc_get_name, NULL, NULL, NULL}, {NULL}};

static PyType_Slot malloc_slots[] = {
    {Py_tp_doc, "malloc(size) -> cupy.cuda.MemoryPointer"},
    {Py_tp_new, malloc_new},
    {Py_tp_call, PyVectorcall_Call},
    {Py_tp_traverse, malloc_traverse},
    {Py_tp_dealloc, malloc_dealloc},
    {Py_tp_members, malloc_members},
    {Py_tp_getset, malloc_properties},
    {0},
};

PyType_Spec malloc_spec = {"allocator._core.Malloc", sizeof(MallocObject), 0,
                           FINAL_TYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                           malloc_slots};

/* Freeing */

static inline void free_here(Block *block)
{
    Place place;

    cupy_place_in_destructor(&place, device_of(block));
    python_free(block, &place);
}

static __attribute__((noinline)) void drop_between_hooks(PyObject *self, Block *block)
{
    int device = device_of(block);
    uint64_t address = array_in(block).offset, size = heap_round(array_in(block).size);
    PyObject *type, *value, *traceback;

    guard_tell(block, "note_free");
    PyErr_Fetch(&type, &value, &traceback);
    bool active = python_reachable() && hooks_active();
    if (active)
        call_from_destructor(client.on_hooked_free, "sikkn", "free_preprocess", device, size,
                             address, self);
    free_here(block);
    if (active)
        call_from_destructor(client.on_hooked_free, "sikkn", "free_postprocess", device, size,
                             address, self);
    PyErr_Restore(type, value, traceback);
}

static inline void drop(PyObject *self, Block *block)
{
    if (block && UNLIKELY(LOAD(client.hooked)))
        drop_between_hooks(self, block);
    else if (LIKELY(block))
        free_here(block);
}

/* Freeing an old array misses the cache at its block, and then at each neighbour. They have often
 * not changed, so all three are fetched together. */
static void memory_dealloc(PyObject *self)
{
    const MemoryFields *fields = cupy_fields(self);

    block_prefetch(fields->block);
    block_prefetch(fields->neighbours[0]);
    block_prefetch(fields->neighbours[1]);
    drop(self, fields->block);
    cupy_memory_dealloc(self);
}

static PyObject *memory_free(PyObject *self, PyObject *UNUSED(nothing))
{
    PyObject *zero = PyLong_FromLong(0);
    int failed = PyObject_SetAttrString(self, "ptr", zero);

    Py_DECREF(zero);
    if (failed)
        return NULL;
    runtime_lock();
    Block *block = cupy_fields(self)->block;
    cupy_fields(self)->block = NULL;
    runtime_unlock();
    drop(self, block);
    Py_RETURN_NONE;
}

static PyObject *memory_get_segment(PyObject *self, void *UNUSED(closure))
{
    runtime_lock();
    Block *block = cupy_fields(self)->block;
    PyObject *segment = Py_NewRef(block ? (PyObject *)SEGMENT_OBJECT(block->segment) : Py_None);
    runtime_unlock();
    return segment;
}

/* Poses as CuPy's class for `isinstance`, since that class is final. CuPy's own C code goes by the
 * true type. */
static PyObject *memory_get_class(PyObject *UNUSED(self), void *UNUSED(closure))
{
    return Py_NewRef(client.pooled_memory_type);
}

static PyObject *memory_record_use(PyObject *self, PyObject *arguments)
{
    Place place;
    PyObject *keeper;

    if (!PyArg_ParseTuple(arguments, "O&O", convert_place, &place, &keeper))
        return NULL;
    runtime_lock();
    return record_use_and_unlock(cupy_fields(self)->block, place, keeper);
}

static PyObject *memory_export(PyObject *self, PyObject *UNUSED(nothing))
{
    runtime_lock();
    if (cupy_fields(self)->block)
        cupy_fields(self)->block->exported = true;
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyMethodDef memory_methods[] = {
    {"free", memory_free, METH_NOARGS, "Return the memory to its pool. Later calls do nothing."},
    {"_export", memory_export, METH_NOARGS, NULL},
    {"_record_use", memory_record_use, METH_VARARGS, NULL},
    {NULL},
};

static PyGetSetDef memory_properties[] = {
    {"_segment", memory_get_segment, NULL, NULL, NULL},
    {"__class__", memory_get_class, NULL, NULL, NULL},
    {NULL},
};

static PyType_Slot memory_slots[] = {
    {Py_tp_doc, "Device memory from a CachingPool."},
    {Py_tp_dealloc, memory_dealloc},
    {Py_tp_methods, memory_methods},
    {Py_tp_getset, memory_properties},
    {0},
};

/* For the client's Python half */

static PyObject *bind_cupy(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *description;

    if (!PyArg_ParseTuple(arguments, "O!OOOOO", &PyTuple_Type, &description, &client.on_miss,
                          &client.on_hooked_malloc, &client.on_hooked_free, &client.get_hooks,
                          &client.pooled_memory_type))
        return NULL;
    Py_INCREF(arguments); /* This keeps the callbacks alive for good. */
    return cupy_bind(description, memory_slots);
}

static PyObject *allocate_unhooked(PyObject *UNUSED(module), PyObject *arguments)
{
    RoutesObject *pool;
    PyObject *size;

    if (!PyArg_ParseTuple(arguments, "O!O", types.routes, &pool, &size) || !require_cupy())
        return NULL;
    return allocate(pool, size);
}

static PyObject *wrap(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *handle;
    Place place;

    if (!PyArg_ParseTuple(arguments, "OO&", &handle, convert_place, &place) || !require_cupy())
        return NULL;
    if (handle != Py_None) /* The thread may have let go of its context since its first block. */
        driver_bind_context(place.device);
    Block *block = handle == Py_None ? NULL : block_claim(handle);
    if (PyErr_Occurred())
        return NULL;
    return block ? cupy_wrap_part(block, &place, array_in(block)) : cupy_wrap(NULL, &place);
}

static PyObject *current_place(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    Place place;

    return require_driver() && require_cupy() && cupy_checked_place(&place) &&
                   cupy_report_streams(&place)
               ? place_to_tuple(place)
               : NULL;
}

static PyObject *expect_hooks(PyObject *UNUSED(module), PyObject *arguments)
{
    int observed = LOAD(client.observed);

    if (!PyArg_ParseTuple(arguments, "|p", &observed))
        return NULL;
    STORE(client.hooked, true);
    STORE(client.observed, observed);
    Py_RETURN_NONE;
}

PyMethodDef cupy_functions[] = {
    {"bind_cupy", bind_cupy, METH_VARARGS, NULL},
    {"cupy_allocate", allocate_unhooked, METH_VARARGS, NULL},
    {"cupy_wrap", wrap, METH_VARARGS, NULL},
    {"cupy_place", current_place, METH_NOARGS, NULL},
    {"expect_hooks", expect_hooks, METH_VARARGS, NULL},
    {NULL},
};
