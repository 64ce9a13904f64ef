/* All that the binding knows of CuPy's insides, and the two driver calls it makes.
 *
 * Filling CuPy's objects directly and calling its C functions is what makes a hit fast. Neither is
 * promised to last, so `bind` checks both; if either differs, everything here goes through CuPy's
 * public Python interface instead.
 */
#include "core.h"

typedef struct {
    PyObject_HEAD
    intptr_t ptr;
    size_t size;
    int device_id;
} BaseMemory;

typedef struct {
    PyObject_HEAD
    void *vtable;
    intptr_t ptr;
    int device_id;
    PyObject *mem;
} MemoryPointer;

enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2 };
enum { STATUS_NONE, STATUS_ACTIVE };

static struct {
    bool direct;
    PyTypeObject *base_type, *pointer_type;
    void *pointer_vtable;
    int (*device)(int skip_dispatch);
    intptr_t (*stream_on)(int device); /* from CuPy 14, where it saves asking for the device */
    intptr_t (*stream)(void);
    intptr_t default_stream;
    bool lists_are_wrong;
    PyObject *public_device, *public_stream, *get_hooks, *find_stream_list;
    int (*capture_info)(void *stream, int *status, uint64_t *id, void *, void *, void *);
    int (*stream_id)(void *stream, uint64_t *id);
} cupy;

static intptr_t take_integer(PyObject *number)
{
    intptr_t value = number ? PyLong_AsSsize_t(number) : -1;
    Py_XDECREF(number);
    return value;
}

static inline int current_device(void)
{
    if (LIKELY(cupy.direct))
        return cupy.device(0);
    return (int)take_integer(PyObject_CallNoArgs(cupy.public_device));
}

static intptr_t ask_for_stream(int device)
{
    if (LIKELY(cupy.direct))
        return cupy.stream_on ? cupy.stream_on(device) : cupy.stream();
    return take_integer(PyObject_CallFunction(cupy.public_stream, "i", device));
}

/* Asking CuPy for the stream costs as much as the whole heap, most of it to find a thread-local
 * list. So each thread finds that list once, and then reads it as CuPy would. */
static inline intptr_t read_stream(PyObject *streams, int device)
{
    intptr_t stream = PyLong_AsSsize_t(PyList_GET_ITEM(streams, device));
    return stream ? stream : cupy.default_stream;
}

static void forget_stream_list(PyObject *capsule)
{
    PyObject *streams = PyCapsule_GetPointer(capsule, NULL);

    if (this_thread.streams == streams)
        this_thread = (ThreadState){this_thread.serial, false, NULL};
    Py_DECREF(streams);
}

/* The list lives until Python's state for this thread is cleared, as CuPy's reference does. */
static void activate_thread(void)
{
    PyObject *streams = NULL, *capsule = NULL, *state = PyThreadState_GetDict();

    this_thread.active = true;
    if (cupy.direct && !cupy.lists_are_wrong && state)
        streams = PyObject_CallNoArgs(cupy.find_stream_list);
    if (streams && PyList_CheckExact(streams))
        capsule = PyCapsule_New(streams, NULL, forget_stream_list);
    if (!capsule)
        Py_XDECREF(streams);
    else if (PyDict_SetItemString(state, "allocator.streams", capsule) == 0)
        this_thread.streams = streams;
    Py_XDECREF(capsule);
}

static __attribute__((noinline)) intptr_t stream_without_list(int device)
{
    intptr_t stream = ask_for_stream(device);

    if (stream != -1 && !this_thread.active)
        activate_thread();
    return PyErr_Occurred() ? -1 : stream;
}

/* Through the driver's own pointer: CuPy's wrapper would drop the GIL, which costs a whole switch
 * interval beside a busy thread. An error means that no capture can be under way on the stream:
 * the thread has no context yet, or the device is dead. */
static uint64_t capture_on(intptr_t stream)
{
    int status = STATUS_NONE;
    uint64_t id;

    if (cupy.capture_info((void *)stream, &status, &id, NULL, NULL, NULL) || status == STATUS_NONE)
        return 0;
    return status == STATUS_ACTIVE ? id + 1 : CAPTURE_BROKEN;
}

bool cupy_current_place(Place *place)
{
    int device = current_device();

    if (UNLIKELY(device < 0))
        return false;
    PyObject *streams = this_thread.streams;
    intptr_t stream = LIKELY(streams) ? read_stream(streams, device) : stream_without_list(device);
    if (UNLIKELY(stream == -1))
        return false;
    if (stream <= STREAM_LEGACY)
        *place = (Place){device, 0, 0};
    else if (stream == STREAM_PER_THREAD)
        *place = (Place){device, -thread_serial(), capture_on(stream)};
    else
        *place = (Place){device, stream, capture_on(stream)};
    return true;
}

static __attribute__((noinline)) intptr_t stream_for_destructor(int device)
{
    PyObject *type, *value, *traceback;

    /* A thread that has done nothing yet may be running a host function, which must not call CUDA.
     */
    if (!this_thread.active || !python_reachable())
        return 0;
    PyErr_Fetch(&type, &value, &traceback);
    intptr_t stream = ask_for_stream(device);
    PyErr_Restore(type, value, traceback);
    return stream;
}

uint64_t cupy_current_capture(int device)
{
    PyObject *streams = this_thread.streams;
    intptr_t stream =
        LIKELY(streams) ? read_stream(streams, device) : stream_for_destructor(device);

    return stream > STREAM_LEGACY && python_reachable() ? capture_on(stream) : 0;
}

bool cupy_stream_has_id(int64_t stream, uint64_t expected)
{
    uint64_t id;
    return cupy.stream_id((void *)(intptr_t)stream, &id) == 0 && id + 1 == expected;
}

bool cupy_hooks_active(void)
{
    if (FLAG(observed))
        return true;

    PyObject *hooks = PyObject_CallNoArgs(cupy.get_hooks);
    int active = hooks ? PyObject_IsTrue(hooks) : -1;
    Py_XDECREF(hooks);
    if (active < 0)
        PyErr_Clear();
    return active > 0;
}

Block **cupy_block_slot(PyObject *memory)
{
    return (Block **)((char *)memory + cupy.base_type->tp_basicsize);
}

static bool set_integer(PyObject *object, const char *name, uint64_t value)
{
    PyObject *number = PyLong_FromUnsignedLongLong(value);
    bool set = number && PyObject_SetAttrString(object, name, number) == 0;
    Py_XDECREF(number);
    return set;
}

static PyObject *new_public_memory(PyTypeObject *type, uint64_t address, uint64_t size, int device)
{
    PyObject *no_arguments = PyTuple_New(0);
    PyObject *memory = no_arguments ? cupy.base_type->tp_new(type, no_arguments, NULL) : NULL;

    Py_XDECREF(no_arguments);
    if (memory && !(set_integer(memory, "ptr", address) && set_integer(memory, "size", size) &&
                    set_integer(memory, "device_id", device)))
        Py_CLEAR(memory);
    return memory;
}

static inline PyObject *new_memory(uint64_t address, uint64_t size, int device)
{
    if (UNLIKELY(!cupy.direct))
        return new_public_memory(core.block_type, address, size, device);

    BaseMemory *memory = PyObject_New(BaseMemory, core.block_type);
    if (LIKELY(memory)) {
        memory->ptr = (intptr_t)address;
        memory->size = size;
        memory->device_id = device;
    }
    return (PyObject *)memory;
}

PyObject *cupy_wrap(Block *block, int device)
{
    uint64_t address = block ? block_address(block) : 0;
    PyObject *memory = new_memory(address, block ? block->size : 0, device);

    if (UNLIKELY(!memory)) {
        if (block)
            block_drop(block);
        return NULL;
    }
    *cupy_block_slot(memory) = block;
    if (UNLIKELY(!cupy.direct)) {
        Py_SETREF(memory, PyObject_CallFunction((PyObject *)cupy.pointer_type, "Oi", memory, 0));
        return memory;
    }

    /* Left untracked: all it refers to is a block, which cannot be part of a cycle. */
    MemoryPointer *pointer = PyObject_GC_New(MemoryPointer, cupy.pointer_type);
    if (UNLIKELY(!pointer)) {
        Py_DECREF(memory);
        return NULL;
    }
    pointer->vtable = cupy.pointer_vtable;
    pointer->ptr = (intptr_t)address;
    pointer->device_id = device;
    pointer->mem = memory;
    return (PyObject *)pointer;
}

void cupy_memory_dealloc(PyObject *memory)
{
    if (LIKELY(cupy.direct)) {
        object_free(memory);
        return;
    }
    cupy.base_type->tp_dealloc(memory);
    if (!PyType_HasFeature(cupy.base_type, Py_TPFLAGS_HEAPTYPE))
        Py_DECREF(core.block_type);
}

/* Builds one of each object the public way, and looks for the fields where they are expected. */
static int layout_matches(void)
{
    const uint64_t address = 0x123456789a00, size = 0xbcdef00, offset = 0x40, device = 0x765;

    if (cupy.base_type->tp_basicsize != sizeof(BaseMemory) || PyType_IS_GC(cupy.base_type) ||
        cupy.pointer_type->tp_basicsize != sizeof(MemoryPointer) ||
        !PyType_IS_GC(cupy.pointer_type))
        return false;

    BaseMemory *memory = (BaseMemory *)new_public_memory(cupy.base_type, address, size, device);
    MemoryPointer *pointer = (MemoryPointer *)PyObject_CallFunction(
        (PyObject *)cupy.pointer_type, "NK", memory, (unsigned long long)offset);
    if (!pointer)
        return -1;
    bool matches = pointer->mem == (PyObject *)memory && (uint64_t)memory->ptr == address &&
                   memory->size == size && (uint64_t)memory->device_id == device &&
                   (uint64_t)pointer->ptr == address + offset &&
                   (uint64_t)pointer->device_id == device;
    cupy.pointer_vtable = pointer->vtable;
    Py_DECREF(pointer);
    return matches;
}

/* Cython names each capsule after its function's signature. */
static void *exported(PyObject *capsule, const char *signature)
{
    return PyCapsule_IsValid(capsule, signature) ? PyCapsule_GetPointer(capsule, signature) : NULL;
}

/* Padded to a MemoryPointer's size, so that Python's allocator puts the two side by side. A free
 * reads one and then the other, and so misses the cache once, not twice. */
static int block_object_size(void)
{
#ifdef Py_GIL_DISABLED
    const size_t collector_header = 0;
#else
    const size_t collector_header = 2 * sizeof(void *);
#endif
    return (int)Py_MAX(cupy.base_type->tp_basicsize + sizeof(Block *),
                       cupy.pointer_type->tp_basicsize + collector_header);
}

static PyObject *bind_cupy(PyObject *UNUSED(module), PyObject *arguments)
{
    PyObject *device, *stream_on, *stream;

    if (core.block_type)
        return PyErr_Format(PyExc_RuntimeError, "the allocator is already bound to CuPy");
    if (!PyArg_ParseTuple(arguments, "O!O!(OOO)OOOOn", &PyType_Type, &cupy.base_type, &PyType_Type,
                          &cupy.pointer_type, &device, &stream_on, &stream, &cupy.public_device,
                          &cupy.public_stream, &cupy.get_hooks, &cupy.find_stream_list,
                          &cupy.default_stream))
        return NULL;
    Py_INCREF(arguments); /* keeps all of the above alive for good */
    cupy.device = exported(device, "int (int __pyx_skip_dispatch)");
    cupy.stream_on = exported(stream_on, "intptr_t (int)");
    cupy.stream = exported(stream, "intptr_t (void)");

    int matches = layout_matches();
    if (matches < 0)
        return NULL;
    cupy.direct = matches && cupy.device && cupy.stream;

    PyType_Spec spec = {
        .name = "allocator._core.Block",
        .basicsize = block_object_size(),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = block_slots,
    };
    core.block_type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, (PyObject *)cupy.base_type);
    return core.block_type ? Py_BuildValue("ON", core.block_type, PyBool_FromLong(cupy.direct))
                           : NULL;
}

static PyObject *bind_driver(PyObject *UNUSED(module), PyObject *arguments)
{
    Py_ssize_t capture_info, stream_id;

    if (!PyArg_ParseTuple(arguments, "nn", &capture_info, &stream_id))
        return NULL;
    cupy.capture_info = (void *)capture_info;
    cupy.stream_id = (void *)stream_id;
    Py_RETURN_NONE;
}

bool cupy_driver_bound(void)
{
    return core.block_type && cupy.capture_info;
}

static PyObject *current_place(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    Place place;

    if (!cupy_driver_bound())
        return PyErr_Format(PyExc_RuntimeError, "the allocator is not bound to the driver");
    if (!cupy_current_place(&place))
        return NULL;
    return Py_BuildValue("iLK", place.device, (long long)place.stream,
                         (unsigned long long)place.capture);
}

/* Checks the shortcut at the one moment when it could go wrong, and returns the new stream's
 * capture. */
static PyObject *stream_changed(PyObject *UNUSED(module), PyObject *UNUSED(nothing))
{
    int device = current_device();
    intptr_t stream = device < 0 ? -1 : stream_without_list(device);

    if (stream == -1)
        return NULL;
    if (this_thread.streams && read_stream(this_thread.streams, device) != stream) {
        cupy.lists_are_wrong = true;
        this_thread.streams = NULL;
    }
    return PyLong_FromUnsignedLongLong(
        stream > STREAM_LEGACY && cupy.capture_info ? capture_on(stream) : 0);
}

PyMethodDef cupy_functions[] = {
    {"bind_cupy", bind_cupy, METH_VARARGS, NULL},
    {"bind_driver", bind_driver, METH_VARARGS, NULL},
    {"current_place", current_place, METH_NOARGS, NULL},
    {"stream_changed", stream_changed, METH_NOARGS, NULL},
    {NULL},
};
