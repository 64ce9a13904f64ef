/* allocator._core */
#include "clients/clients.h"
#include "runtime/fences.h"

static int add_types(PyObject *module)
{
    const struct {
        PyTypeObject **type;
        PyType_Spec *spec;
    } all[] = {
        {&types.core, &core_spec},       {&types.arena, &arena_spec},
        {&types.segment, &segment_spec}, {&types.block, &block_spec},
        {&types.routes, &routes_spec},   {&types.scope, &scope_spec},
        {&types.lock, &lock_spec},       {&types.guard, &guard_spec},
        {&types.malloc, &malloc_spec},   {&types.page, &page_spec},
        {&types.watcher, &watcher_spec}, {&types.pinned, &pinned_spec},
        {&types.uses, &uses_spec},       {&types.stream_method, &stream_method_spec},
    };

    for (size_t i = 0; i < Py_ARRAY_LENGTH(all); i++) {
        PyTypeObject **type = all[i].type;
        if (!*type && !(*type = (PyTypeObject *)PyType_FromSpec(all[i].spec)))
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
        CONSTANT(HEAP_UNIT),
        CONSTANT(HEAP_SMALL_MAX),
        CONSTANT(HEAP_SIZE_MAX),
        CONSTANT(HEAP_NEVER),
        CONSTANT(CAPTURE_BROKEN),
        CONSTANT(CLAIM_CERTAIN),
        CONSTANT(CLAIM_FREED_INSIDE),
        CONSTANT(CLAIM_FREED_OUTSIDE),
        CONSTANT(MAX_FRAMES),
        CONSTANT(ARENA_STREAM),
        CONSTANT(ARENA_UNOWNED),
        CONSTANT(ARENA_GRAPH),
        CONSTANT(ARENA_UNMAPPED),
        CONSTANT(BLOCK_FREE),
        CONSTANT(BLOCK_ALLOCATED),
        CONSTANT(BLOCK_HELD),
        CONSTANT(ACTION_OOM),
        CONSTANT(COUNT_RETRIES),
        CONSTANT(COUNT_OOMS),
        CONSTANT(COUNT_SKIPPED_EMPTY_CACHE),
        CONSTANT(COUNT_WAITS),
        CONSTANT(COUNT_WAIT_NANOSECONDS),
        CONSTANT(ARENA_TRANSIT),
        CONSTANT(HEAP_PAGE),
        CONSTANT(RED_ZONE),
        CONSTANT(USUAL_EFFORT),
        CONSTANT(REACH_NONE),
        CONSTANT(REACH_PASSED),
        CONSTANT(REACH_FENCEABLE),
        CONSTANT(REACH_STREAM),
        CONSTANT(REACH_ALL),
        CONSTANT(ASK_MARK),
        CONSTANT(ASK_ALL),
        CONSTANT(ASK_NONE),
        CONSTANT(FOUND_BUSY),
        CONSTANT(FOUND_OWN_BUSY),
        CONSTANT(FOUND_CAPTURE),
    };

    for (size_t i = 0; i < Py_ARRAY_LENGTH(constants); i++) {
        PyObject *value = PyLong_FromUnsignedLong(constants[i].value);
        int status = PyModule_AddObjectRef(module, constants[i].name, value);
        Py_XDECREF(value);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int core_exec(PyObject *module)
{
    PyMethodDef *const functions[] = {stack_functions,   event_functions,     driver_functions,
                                      capture_functions, block_functions,     inspect_functions,
                                      search_functions,  stream_functions,    cupy_functions,
                                      context_functions, torch_functions,     plain_functions,
                                      pinned_functions,  cupy_peer_functions, sharing_functions,
                                      guard_functions,   call_functions};

    if (!scope_variable) {
#ifdef Py_GIL_DISABLED
        runtime_use_mutex();
#endif
        streams_bind();
        host_use_allocator(PyMem_RawCalloc, PyMem_RawFree);
        if (!(scope_variable = PyContextVar_New("allocator.scope", NULL)))
            return -1;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(functions); i++)
        if (PyModule_AddFunctions(module, functions[i]) < 0)
            return -1;
    if (add_types(module) < 0 || add_constants(module) < 0)
        return -1;
    return PyModule_AddObjectRef(module, "scope_variable", scope_variable);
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

static PyModuleDef core_module = {PyModuleDef_HEAD_INIT, .m_name = "allocator._core",
                                  .m_doc = "The heap and the fast path.", .m_slots = core_slots};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&core_module);
}
