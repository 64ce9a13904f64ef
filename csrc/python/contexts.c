/* An entry into a pool's context. It lives in a context variable, which tasks inherit and may keep
 * after the `with` block has ended, and which other threads may be handed. */
#include "python.h"

typedef struct ScopeObject {
    PyObject_HEAD
    RoutesObject *pool, *instead_of;
    struct ScopeObject *outer; /* under the runtime's lock */
    int64_t thread;
    char open;
    bool closed_by_its_thread;
    bool uniform; /* All outer scopes have the same `thread` and `instead_of`. */
} ScopeObject;

PyObject *scope_variable;

/* The variable's value on this thread, for reading without the GIL. The thread's context keeps the
 * scope alive, so this holds for as long as that context is current. */
static _Thread_local struct {
    /* the scopes that the thread has opened, less those that it has closed itself */
    size_t open_scopes;
    ScopeObject *innermost;
    uint64_t thread_state, context_version;
} noted;

/* Returns a new reference to the next scope out, or NULL. If that scope is closed, `scope` skips it
 * from now on, so each walk halves a run of closed scopes, and frees those that no task still
 * names. */
static ScopeObject *step_out(ScopeObject *scope)
{
    int64_t thread = thread_serial();

    runtime_lock();
    ScopeObject *outer = scope->outer;
    /* If another thread closed the scope, the scope's own thread may be allocating from its pool at
     * this moment. */
    if (outer && !outer->open && (outer->closed_by_its_thread || outer->thread == thread))
        scope->outer = (ScopeObject *)Py_XNewRef(outer->outer);
    else
        Py_XINCREF(outer);
    runtime_unlock();
    return outer;
}

RoutesObject *pool_in_context(RoutesObject *pool)
{
    PyObject *innermost;

    if (PyContextVar_Get(scope_variable, NULL, &innermost) < 0 || !innermost)
        return pool;
    if (!Py_IS_TYPE(innermost, types.scope)) {
        Py_DECREF(innermost);
        return pool;
    }
    for (ScopeObject *scope = (ScopeObject *)innermost; scope;) {
        bool applies = scope->instead_of == pool && scope->thread == thread_serial();
        if (applies && scope->open) {
            pool = scope->pool;
            Py_DECREF(scope); /* The thread's context keeps it, and so its pool, alive. */
            break;
        }
        ScopeObject *outer = applies || !scope->uniform ? step_out(scope) : NULL;
        Py_DECREF(scope);
        scope = outer;
    }
    return pool;
}

void scope_note(void)
{
    const PyThreadState *state = PyThreadState_Get();
    PyObject *innermost = NULL;

    PyContextVar_Get(scope_variable, NULL, &innermost);
    bool is_scope = innermost && Py_IS_TYPE(innermost, types.scope);
    noted.innermost = is_scope ? (ScopeObject *)innermost : NULL;
    noted.thread_state = state->id;
    noted.context_version = state->context_ver;
    Py_XDECREF(innermost);
}

RoutesObject *pool_as_noted(RoutesObject *pool)
{
    const PyThreadState *state = noted.open_scopes ? PyGILState_GetThisThreadState() : NULL;

    if (LIKELY(!state || !state->context))
        return pool;
    if (state->id != noted.thread_state || state->context_ver != noted.context_version)
        return NULL;
    int64_t thread = thread_serial();
    const ScopeObject *scope = noted.innermost;
    runtime_lock();
    while (scope && !(scope->open && scope->instead_of == pool && scope->thread == thread))
        scope = scope->outer;
    pool = scope ? scope->pool : pool;
    runtime_unlock();
    return pool;
}

static PyObject *set_scope(PyObject *UNUSED(module), PyObject *scope)
{
    PyObject *token = PyContextVar_Set(scope_variable, scope);

    if (!token)
        return NULL;
    scope_note();
    Py_DECREF(token); /* The token has kept the old scope alive until now. */
    Py_RETURN_NONE;
}

PyMethodDef context_functions[] = {{"set_scope", set_scope, METH_O, NULL}, {NULL}};

static PyObject *scope_new(PyTypeObject *type, PyObject *arguments, PyObject *UNUSED(keywords))
{
    PyObject *pool, *instead_of, *outer;

    if (!PyArg_ParseTuple(arguments, "O!O!O", types.routes, &pool, types.routes, &instead_of,
                          &outer))
        return NULL;
    ScopeObject *self = (ScopeObject *)type->tp_alloc(type, 0);
    if (self) {
        self->pool = (RoutesObject *)Py_NewRef(pool);
        self->instead_of = (RoutesObject *)Py_NewRef(instead_of);
        self->outer = Py_IS_TYPE(outer, type) ? (ScopeObject *)Py_NewRef(outer) : NULL;
        self->thread = thread_serial();
        self->open = true;
        noted.open_scopes++;
        self->uniform =
            !self->outer || (self->outer->uniform && self->outer->thread == self->thread &&
                             self->outer->instead_of == self->instead_of);
    }
    return (PyObject *)self;
}

/* Frees the outer scopes in a loop, since recursion would overflow the stack on a long chain. */
static void scope_dealloc(ScopeObject *self)
{
    ScopeObject *outer = self->outer;

    Py_XDECREF(self->pool);
    Py_XDECREF(self->instead_of);
    object_free(self);
    while (outer && Py_REFCNT(outer) == 1) {
        ScopeObject *last = outer;
        outer = last->outer;
        last->outer = NULL;
        Py_DECREF(last);
    }
    Py_XDECREF(outer);
}

static PyObject *scope_close(ScopeObject *self, PyObject *UNUSED(arguments))
{
    bool by_its_thread = self->thread == thread_serial();

    runtime_lock();
    noted.open_scopes -= by_its_thread && self->open;
    self->open = false;
    self->closed_by_its_thread = by_its_thread;
    runtime_unlock();
    Py_RETURN_NONE;
}

static PyObject *scope_step_out(ScopeObject *self, PyObject *UNUSED(arguments))
{
    ScopeObject *outer = step_out(self);
    return outer ? (PyObject *)outer : Py_NewRef(Py_None);
}

static PyMethodDef scope_methods[] = {
    {"close", (PyCFunction)scope_close, METH_NOARGS, NULL},
    {"step_out", (PyCFunction)scope_step_out, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef scope_members[] = {
    {"pool", T_OBJECT, offsetof(ScopeObject, pool), READONLY, NULL},
    {"thread", T_LONG, offsetof(ScopeObject, thread), READONLY, NULL},
    {"open", T_BOOL, offsetof(ScopeObject, open), READONLY, NULL},
    {NULL},
};

static PyType_Slot scope_slots[] = {
    {Py_tp_new, scope_new},
    {Py_tp_dealloc, scope_dealloc},
    {Py_tp_methods, scope_methods},
    {Py_tp_members, scope_members},
    {0},
};

PyType_Spec scope_spec = {"allocator._core.Scope", sizeof(ScopeObject), 0, FINAL_TYPE, scope_slots};
