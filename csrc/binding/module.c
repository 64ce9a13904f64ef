/* allocator._core: the module, and the switches that the Python layers set. */
#include "core.h"

Core core;
_Thread_local ThreadState this_thread;

static PyObject *set_callbacks(PyObject *UNUSED(module), PyObject *arguments)
{
    if (!PyArg_ParseTuple(arguments, "OOOOU", &core.on_hooked_malloc, &core.on_hooked_free,
                          &core.on_parked, &core.on_surplus, &core.own_folder))
        return NULL;
    Py_INCREF(arguments); /* keeps them alive for good */
    Py_RETURN_NONE;
}

static PyObject *expect_hooks(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    SET_FLAG(hooked, true);
    Py_RETURN_NONE;
}

static PyObject *set_observed(PyObject *UNUSED(module), PyObject *observed)
{
    SET_FLAG(observed, observed == Py_True);
    Py_RETURN_NONE;
}

static PyObject *go_dormant(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    SET_FLAG(dormant, true);
    Py_RETURN_NONE;
}

static PyObject *get_thread_serial(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    return PyLong_FromLongLong(thread_serial());
}

static PyObject *thread_is_active(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    return PyBool_FromLong(this_thread.active);
}

static PyMethodDef switches[] = {
    {"set_callbacks", set_callbacks, METH_VARARGS, NULL},
    {"expect_hooks", expect_hooks, METH_NOARGS, NULL},
    {"set_observed", set_observed, METH_O, NULL},
    {"go_dormant", go_dormant, METH_NOARGS, NULL},
    {"thread_serial", get_thread_serial, METH_NOARGS, NULL},
    {"thread_is_active", thread_is_active, METH_NOARGS, NULL},
    {NULL},
};

static int add_types(PyObject *module)
{
    const struct {
        PyTypeObject **type;
        PyType_Spec *spec;
    } types[] = {
        {&core.account_type, &account_spec}, {&core.arena_type, &arena_spec},
        {&core.segment_type, &segment_spec}, {&core.parked_type, &parked_spec},
        {&core.router_type, &router_spec},   {&core.scope_type, &scope_spec},
        {&core.malloc_type, &malloc_spec},   {&core.life_type, &life_spec},
    };

    for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++) {
        PyTypeObject **type = types[i].type;
        if (!*type && !(*type = (PyTypeObject *)PyType_FromSpec(types[i].spec)))
            return -1;
        if (PyModule_AddType(module, *type) < 0)
            return -1;
    }
    return 0;
}

#define CONSTANT(name) {#name, name}

static int add_constants(PyObject *module)
{
    const struct {
        const char *name;
        uint64_t value;
    } constants[] = {
        CONSTANT(HEAP_UNIT),          CONSTANT(HEAP_SMALL_MAX),
        CONSTANT(HEAP_SIZE_MAX),      CONSTANT(HEAP_NEVER),
        CONSTANT(CAPTURE_BROKEN),     CONSTANT(MAX_FRAMES),
        CONSTANT(ARENA_STREAM),       CONSTANT(ARENA_ORPHAN),
        CONSTANT(ARENA_GRAPH),        CONSTANT(ARENA_UNMAPPED),
        CONSTANT(BLOCK_FREE),         CONSTANT(BLOCK_ALLOCATED),
        CONSTANT(BLOCK_HELD),         CONSTANT(ACTION_CAPTURE_BEGIN),
        CONSTANT(ACTION_CAPTURE_END), CONSTANT(ACTION_OOM),
        CONSTANT(HEAP_DAWN),
    };

    for (size_t i = 0; i < Py_ARRAY_LENGTH(constants); i++) {
        PyObject *value = PyLong_FromUnsignedLongLong(constants[i].value);
        int status = PyModule_AddObjectRef(module, constants[i].name, value);
        Py_XDECREF(value);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int core_exec(PyObject *module)
{
    if (!core.scope_variable) {
        heap_init(&core.heap, PyMem_RawCalloc, PyMem_RawFree);
        if (!(core.scope_variable = PyContextVar_New("allocator.scope", NULL)))
            return -1;
    }
    if (add_types(module) < 0 || add_constants(module) < 0 ||
        PyModule_AddFunctions(module, cupy_functions) < 0 ||
        PyModule_AddFunctions(module, graph_functions) < 0 ||
        PyModule_AddFunctions(module, inspect_functions) < 0)
        return -1;
    return PyModule_AddObjectRef(module, "scope_variable", core.scope_variable);
}

static PyModuleDef_Slot core_slots[] = {
    {Py_mod_exec, core_exec},
#if PY_VERSION_HEX >= 0x030C0000
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED},
#endif
#if PY_VERSION_HEX >= 0x030D0000
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyModuleDef core_module = {
    PyModuleDef_HEAD_INIT, .m_name = "allocator._core", .m_doc = "The heap and the fast path.",
    .m_methods = switches, .m_slots = core_slots,
};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&core_module);
}
