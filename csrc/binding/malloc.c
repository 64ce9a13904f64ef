/* The fast path: from a size to an arena, by way of the pool context, device, stream and capture.
 */
#include "core.h"

enum { CACHED_ROUTES = 16 };

/* One pool's arenas, by place. Python fills `routes`, and retires an arena when it takes it out. */
typedef struct {
    PyObject_HEAD
    PyObject *routes;
    PyObject *on_miss;
    struct {
        Place place;
        ArenaObject *arena;
    } cache[CACHED_ROUTES];
} RouterObject;

/* An entry into a pool's context. It lives in a context variable, which tasks inherit and may keep
 * after the `with` block has ended, and which other threads may be handed. */
typedef struct ScopeObject {
    PyObject_HEAD
    RouterObject *router, *instead_of;
    struct ScopeObject *outer;
    long long thread;
    char open;
} ScopeObject;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *owner;
    RouterObject *router;
} MallocObject;

/* A borrowed reference: the thread's context keeps every scope, and so its router, alive. */
static inline RouterObject *router_in_context(RouterObject *router)
{
    PyObject *innermost;

    if (PyContextVar_Get(core.scope_variable, NULL, &innermost) < 0 || !innermost)
        return router;
    ScopeObject *scope = Py_IS_TYPE(innermost, core.scope_type) ? (ScopeObject *)innermost : NULL;
    while (scope &&
           !(scope->open && scope->instead_of == router && scope->thread == thread_serial()))
        scope = scope->outer;
    Py_DECREF(innermost);
    return scope ? scope->router : router;
}

static inline size_t cache_slot(Place place)
{
    uint64_t hash = (place.stream + place.capture) * UINT64_C(0x9e3779b97f4a7c15);
    return ((hash >> 32) + place.device) % CACHED_ROUTES;
}

static __attribute__((noinline)) ArenaObject *look_up_route(RouterObject *router, Place place)
{
    PyObject *key = Py_BuildValue("iLK", place.device, (long long)place.stream,
                                  (unsigned long long)place.capture);
    PyObject *found = key ? PyObject_GetItem(router->routes, key) : NULL;

    Py_XDECREF(key);
    if (!found || !Py_IS_TYPE(found, core.arena_type)) {
        Py_XDECREF(found);
        PyErr_Clear();
        return NULL;
    }
    core_lock();
    size_t slot = cache_slot(place);
    ArenaObject *displaced = router->cache[slot].arena;
    router->cache[slot].place = place;
    router->cache[slot].arena = (ArenaObject *)Py_NewRef(found);
    core_unlock();
    Py_XDECREF(displaced);
    return (ArenaObject *)found;
}

/* A new reference, or NULL with no error. */
static inline ArenaObject *find_arena(RouterObject *router, Place place)
{
    size_t slot = cache_slot(place);

    core_lock();
    ArenaObject *arena = router->cache[slot].arena;
    const Place *cached = &router->cache[slot].place;
    bool valid = arena && cached->stream == place.stream && cached->capture == place.capture &&
                 cached->device == place.device && !arena->arena->successor;
    if (LIKELY(valid))
        Py_INCREF(arena);
    core_unlock_only();
    return LIKELY(valid) ? arena : look_up_route(router, place);
}

static inline PyObject *allocate(RouterObject *router, PyObject *request)
{
    Py_ssize_t size = PyLong_CheckExact(request) ? PyLong_AsSsize_t(request) : -1;
    Place place;

    if (UNLIKELY((uint64_t)size > HEAP_SIZE_MAX)) {
        PyErr_Clear(); /* Python has better words for what is wrong with it */
    } else if (LIKELY(cupy_driver_bound())) {
        if (UNLIKELY(!cupy_current_place(&place)))
            return NULL;
        ArenaObject *arena = find_arena(router, place);
        PyObject *pointer = NULL;
        if (LIKELY(arena)) {
            if (UNLIKELY(size == 0))
                pointer = cupy_wrap(NULL, place.device);
            else if (LIKELY(!arena->stream_id) ||
                     cupy_stream_has_id(place.stream, arena->stream_id))
                pointer = block_allocate(arena, heap_class_of(size), size, true, false);
            Py_DECREF(arena);
        }
        if (LIKELY(pointer) || PyErr_Occurred())
            return pointer;
    }
    Py_INCREF(router);
    PyObject *pointer = PyObject_CallOneArg(router->on_miss, request);
    Py_DECREF(router);
    return pointer;
}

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

    RouterObject *router = router_in_context(((MallocObject *)callable)->router);
    if (UNLIKELY(FLAG(hooked)) && cupy_hooks_active())
        return PyObject_CallFunction(core.on_hooked_malloc, "OO", router, arguments[0]);
    return allocate(router, arguments[0]);
}

/* Malloc */

static PyObject *malloc_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *owner, *router;

    if (!PyArg_ParseTuple(arguments, "OO!", &owner, core.router_type, &router))
        return NULL;
    MallocObject *self = (MallocObject *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = malloc_call;
        self->owner = Py_NewRef(owner);
        self->router = (RouterObject *)Py_NewRef(router);
    }
    return (PyObject *)self;
}

static int malloc_traverse(MallocObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->owner);
    Py_VISIT(self->router);
    return 0;
}

static void malloc_dealloc(MallocObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->router);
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

/* Router */

static PyObject *router_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *routes, *on_miss;

    if (!PyArg_ParseTuple(arguments, "O!O", &PyDict_Type, &routes, &on_miss))
        return NULL;
    RouterObject *self = (RouterObject *)type->tp_alloc(type, 0);
    if (self) {
        self->routes = Py_NewRef(routes);
        self->on_miss = Py_NewRef(on_miss);
    }
    return (PyObject *)self;
}

static int router_traverse(RouterObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->routes);
    Py_VISIT(self->on_miss);
    return 0;
}

static void router_dealloc(RouterObject *self)
{
    PyObject_GC_UnTrack(self);
    for (size_t slot = 0; slot < CACHED_ROUTES; slot++)
        Py_XDECREF(self->cache[slot].arena);
    Py_XDECREF(self->routes);
    Py_XDECREF(self->on_miss);
    object_free(self);
}

static PyObject *router_allocate(RouterObject *self, PyObject *size)
{
    return allocate(self, size);
}

static PyObject *router_get_in_context(RouterObject *self, PyObject *UNUSED(nothing))
{
    return Py_NewRef(router_in_context(self));
}

static PyMethodDef router_methods[] = {
    {"allocate", (PyCFunction)router_allocate, METH_O, NULL},
    {"in_context", (PyCFunction)router_get_in_context, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot router_slots[] = {
    {Py_tp_new, router_new},
    {Py_tp_traverse, router_traverse},
    {Py_tp_dealloc, router_dealloc},
    {Py_tp_methods, router_methods},
    {0},
};

PyType_Spec router_spec = {"allocator._core.Router", sizeof(RouterObject), 0,
                           FINAL_TYPE | Py_TPFLAGS_HAVE_GC, router_slots};

/* Scope */

static PyObject *scope_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *router, *instead_of, *outer;

    if (!PyArg_ParseTuple(arguments, "O!O!O", core.router_type, &router, core.router_type,
                          &instead_of, &outer))
        return NULL;
    ScopeObject *self = (ScopeObject *)type->tp_alloc(type, 0);
    if (self) {
        self->router = (RouterObject *)Py_NewRef(router);
        self->instead_of = (RouterObject *)Py_NewRef(instead_of);
        self->outer = Py_IS_TYPE(outer, type) ? (ScopeObject *)Py_NewRef(outer) : NULL;
        self->thread = thread_serial();
        self->open = true;
    }
    return (PyObject *)self;
}

static void scope_dealloc(ScopeObject *self)
{
    Py_XDECREF(self->router);
    Py_XDECREF(self->instead_of);
    Py_XDECREF(self->outer);
    object_free(self);
}

static PyMemberDef scope_members[] = {
    {"router", T_OBJECT, offsetof(ScopeObject, router), READONLY, NULL},
    {"outer", T_OBJECT, offsetof(ScopeObject, outer), READONLY, NULL},
    {"thread", T_LONGLONG, offsetof(ScopeObject, thread), READONLY, NULL},
    {"open", T_BOOL, offsetof(ScopeObject, open), 0, NULL},
    {NULL},
};

static PyType_Slot scope_slots[] = {
    {Py_tp_new, scope_new},
    {Py_tp_dealloc, scope_dealloc},
    {Py_tp_members, scope_members},
    {0},
};

PyType_Spec scope_spec = {"allocator._core.Scope", sizeof(ScopeObject), 0, FINAL_TYPE, scope_slots};
