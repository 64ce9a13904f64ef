/* Python's handle on a pool's routes. */
#include "python.h"

static int routes_traverse(RoutesObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->serve);
    return 0;
}

static int routes_clear(RoutesObject *self)
{
    runtime_lock();
    memset(self->routes.open, 0, sizeof self->routes.open);
    runtime_unlock();
    Py_CLEAR(self->serve);
    return 0;
}

static void routes_dealloc(RoutesObject *self)
{
    PyObject_GC_UnTrack(self);
    runtime_lock();
    routes_remove(&self->routes, NULL, NULL);
    runtime_unlock();
    host_free(self->routes.buckets);
    routes_clear(self);
    object_free(self);
}

/* The routes need no reference to the core: `serve` keeps the pool's state alive, and that state
 * keeps the core. */
static PyObject *routes_set_open(RoutesObject *self, PyObject *arguments)
{
    CoreObject *owner;
    int open, forget = false;

    if (!PyArg_ParseTuple(arguments, "O!p|p", types.core, &owner, &open, &forget))
        return NULL;
    runtime_lock();
    *routes_account(&self->routes, owner->core.device) = open ? &owner->core.account : NULL;
    if (forget)
        routes_remove(&self->routes, &owner->core.account, NULL);
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *routes_arena(RoutesObject *self, PyObject *arguments)
{
    CoreObject *owner;
    Place place;
    int after_graphs = false;

    if (!PyArg_ParseTuple(arguments, "O!O&|p", types.core, &owner, convert_place, &place,
                          &after_graphs) ||
        !require_driver())
        return NULL;
    runtime_lock();
    Stream *stream = stream_visit(&place);
    Route *route = stream ? routes_get(&self->routes, &owner->core.account, stream, NULL) : NULL;
    if (route && after_graphs && !route->after_graphs)
        route->after_graphs = arena_new(&heap, &owner->core.account, ARENA_UNOWNED, stream, 0);
    Arena *arena = !route ? NULL : after_graphs ? route->after_graphs : route->arena;
    if (arena)
        arena->references++;
    runtime_unlock();
    uint64_t id;
    if (!stream && place.stream > ANY_STREAM && !place.capture &&
        !check_driver(driver.stream_id(place.stream, &id)))
        return NULL;
    return arena_wrap(owner, arena);
}

static PyObject *routes_set_capture(RoutesObject *self, PyObject *arguments)
{
    ArenaObject *graphs;
    int routed;

    if (!PyArg_ParseTuple(arguments, "O!p", types.arena, &graphs, &routed))
        return NULL;
    Arena *arena = graphs->arena;
    runtime_lock();
    bool done = !routed || routes_get(&self->routes, arena->account, arena->stream, arena);
    if (!routed)
        routes_remove(&self->routes, NULL, arena);
    runtime_unlock();
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyMethodDef routes_methods[] = {
    {"set_open", (PyCFunction)routes_set_open, METH_VARARGS, NULL},
    {"arena", (PyCFunction)routes_arena, METH_VARARGS, NULL},
    {"route_capture", (PyCFunction)routes_set_capture, METH_VARARGS, NULL},
    {NULL},
};

static PyMemberDef routes_members[] = {
    {"serve", T_OBJECT_EX, offsetof(RoutesObject, serve), 0, NULL},
    {"count", T_PYSSIZET, offsetof(RoutesObject, routes.count), READONLY, NULL},
    {"share_streams", T_BOOL, offsetof(RoutesObject, routes.share_streams), 0, NULL},
    {NULL},
};

static PyType_Slot routes_slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_traverse, routes_traverse},
    {Py_tp_clear, routes_clear},
    {Py_tp_dealloc, routes_dealloc},
    {Py_tp_methods, routes_methods},
    {Py_tp_members, routes_members},
    {0},
};

PyType_Spec routes_spec = {"allocator._core.Routes", sizeof(RoutesObject), 0,
                           FINAL_TYPE | Py_TPFLAGS_HAVE_GC, routes_slots};
