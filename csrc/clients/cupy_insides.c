/* The layout of CuPy's objects, and the shortcuts to its current device and stream.
 *
 * Filling CuPy's objects directly and calling its C functions is what makes a hit fast. None of
 * that is promised to last. `cupy_bind` checks the layout and the functions, and if either differs
 * all here goes through CuPy's public interface. Its list of current streams is checked at each
 * miss, and has a fallback of its own.
 */
#include "clients.h"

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

typedef struct {
    bool active; /* The thread has allocated or switched streams, so CuPy has state for it. */
    bool has_context;
    PyObject *streams; /* CuPy's list of this thread's current streams, if that could be found */
} ThreadState;

PyTypeObject *cupy_memory_type;
static _Thread_local ThreadState cupy_thread;

static struct {
    bool direct;
    PyTypeObject *base_type, *pointer_type;
    void *pointer_vtable;
    int (*device)(int skip_dispatch);
    intptr_t (*stream_on)(int device); /* from CuPy 14, where it saves asking for the device */
    intptr_t (*stream)(void);
    intptr_t default_stream;
    bool lists_are_wrong;
    PyObject *public_device, *public_stream, *find_stream_list, *plain_memory_type;
    PyObject *ptr_field, *size_field, *device_field; /* BaseMemory's descriptors */
    PyObject *ptr_name, *no_arguments;
    PyObject *zero; /* Comparing a handle with this object is quicker than converting it. */
} cupy;

static intptr_t take_integer(PyObject *number)
{
    intptr_t value = number ? PyLong_AsSsize_t(number) : -1;
    Py_XDECREF(number);
    return value;
}

inline __attribute__((always_inline)) int cupy_device(void)
{
    if (LIKELY(cupy.direct))
        return cupy.device(0);
    return (int)take_integer(PyObject_CallNoArgs(cupy.public_device));
}

/* It reads the stream's dictionary, since a read of `ptr` counts as a use. */
static intptr_t public_stream_on(int device)
{
    PyObject *index = PyLong_FromLong(device);
    PyObject *stream = index ? PyObject_CallOneArg(cupy.public_stream, index) : NULL;
    PyObject *fields = stream ? PyObject_GenericGetDict(stream, NULL) : NULL;
    intptr_t handle = take_integer(fields ? PyObject_GetItem(fields, cupy.ptr_name) : NULL);

    Py_XDECREF(index), Py_XDECREF(stream), Py_XDECREF(fields);
    return handle ? handle : cupy.default_stream;
}

static intptr_t ask_for_stream(int device)
{
    if (LIKELY(cupy.direct))
        return cupy.stream_on ? cupy.stream_on(device) : cupy.stream();
    return public_stream_on(device);
}

/* Asking CuPy for the stream costs as much as the whole heap, most of it to find a thread-local
 * list. So each thread finds that list once, and then reads it as CuPy would. */
static inline intptr_t read_stream(PyObject *streams, int device)
{
    PyObject *handle = PyList_GET_ITEM(streams, device);
    intptr_t stream = handle == cupy.zero ? 0 : PyLong_AsSsize_t(handle);

    return stream ? stream : cupy.default_stream;
}

int64_t cupy_key(intptr_t handle)
{
    return key_of(handle ? handle : cupy.default_stream);
}

static void forget_stream_list(PyObject *capsule)
{
    PyObject *streams = PyCapsule_GetPointer(capsule, NULL);

    if (cupy_thread.streams == streams)
        cupy_thread = (ThreadState){0};
    Py_DECREF(streams);
}

/* The list lives until Python's state for this thread is cleared, as CuPy's reference does. */
static void activate_thread(void)
{
    PyObject *streams = NULL, *capsule = NULL, *state = PyThreadState_GetDict();

    cupy_thread.active = thread_calls_cuda = true;
    if (cupy.direct && !cupy.lists_are_wrong && state)
        streams = PyObject_CallNoArgs(cupy.find_stream_list);
    if (streams && PyList_CheckExact(streams))
        capsule = PyCapsule_New(streams, NULL, forget_stream_list);
    if (!capsule)
        Py_XDECREF(streams);
    else if (PyDict_SetItemString(state, "allocator.streams", capsule) == 0)
        cupy_thread.streams = streams;
    Py_XDECREF(capsule);
}

static __attribute__((noinline)) intptr_t stream_without_list(int device)
{
    intptr_t stream = ask_for_stream(device);

    if (stream != -1 && !cupy_thread.active)
        activate_thread();
    return PyErr_Occurred() ? -1 : stream;
}

bool cupy_current_place(Place *place)
{
    int device = cupy_device();

    if (UNLIKELY(device < 0))
        return false;
    PyObject *streams = cupy_thread.streams;
    intptr_t stream = LIKELY(streams) ? read_stream(streams, device) : stream_without_list(device);
    if (UNLIKELY(stream == -1))
        return false;
    place_find(place, device, stream);
    return true;
}

bool cupy_place_on(Place *place, int device)
{
    PyObject *streams = cupy_thread.streams;
    intptr_t stream = streams ? read_stream(streams, device) : public_stream_on(device);

    if (stream != -1)
        place_find(place, device, stream);
    return stream != -1;
}

bool cupy_checked_place(Place *place)
{
    int device = cupy_device();
    intptr_t stream = device < 0 ? -1 : stream_without_list(device);

    if (stream == -1)
        return false;
    if (cupy_thread.streams && read_stream(cupy_thread.streams, device) != stream) {
        cupy.lists_are_wrong = true;
        cupy_thread.streams = NULL;
    }
    place_find(place, device, stream);
    return true;
}

/* The stream that the thread last reported on the device, or -1. Every switch is reported. */
static intptr_t reported_stream(int device)
{
    runtime_lock();
    const Current *entry = this_thread ? thread_current(this_thread, device) : NULL;
    intptr_t stream = entry && entry->stream ? handle_of(entry->stream->key) : -1;
    runtime_unlock();
    return stream;
}

static __attribute__((noinline)) intptr_t stream_for_destructor(int device)
{
    PyObject *type, *value, *traceback;

    if (!cupy_thread.active || !python_reachable())
        return 0;
    intptr_t stream = reported_stream(device);
    if (stream != -1)
        return stream;
    PyErr_Fetch(&type, &value, &traceback);
    stream = ask_for_stream(device);
    PyErr_Restore(type, value, traceback);
    return stream;
}

void cupy_place_in_destructor(Place *place, int device)
{
    PyObject *streams = cupy_thread.streams;
    intptr_t stream =
        LIKELY(streams) ? read_stream(streams, device) : stream_for_destructor(device);

    place_find(place, device, stream > STREAM_LEGACY && python_reachable() ? stream : 0);
}

MemoryFields *cupy_fields(PyObject *memory)
{
    return (MemoryFields *)((char *)memory + cupy.base_type->tp_basicsize);
}

static bool set_integer(PyObject *object, PyObject *field, uint64_t value)
{
    PyObject *number = PyLong_FromUnsignedLongLong(value);
    bool set = number && Py_TYPE(field)->tp_descr_set(field, object, number) == 0;
    Py_XDECREF(number);
    return set;
}

static PyObject *new_public_memory(PyTypeObject *type, uint64_t address, uint64_t size, int device)
{
    PyObject *memory = cupy.base_type->tp_new(type, cupy.no_arguments, NULL);

    if (memory && !(set_integer(memory, cupy.ptr_field, address) &&
                    set_integer(memory, cupy.size_field, size) &&
                    set_integer(memory, cupy.device_field, device)))
        Py_CLEAR(memory);
    return memory;
}

static inline PyObject *new_memory(uint64_t address, uint64_t size, int device)
{
    if (UNLIKELY(!cupy.direct))
        return new_public_memory(cupy_memory_type, address, size, device);

    BaseMemory *memory = PyObject_New(BaseMemory, cupy_memory_type);
    if (LIKELY(memory)) {
        memory->ptr = (intptr_t)address;
        memory->size = size;
        memory->device_id = device;
    }
    return (PyObject *)memory;
}

/* It takes over the reference to `memory`, which may be NULL. */
static PyObject *new_public_pointer(PyObject *memory)
{
    PyObject *arguments[] = {memory, cupy.zero};
    PyObject *pointer =
        memory ? PyObject_Vectorcall((PyObject *)cupy.pointer_type, arguments, 2, NULL) : NULL;

    Py_XDECREF(memory);
    return pointer;
}

inline __attribute__((always_inline)) PyObject *cupy_wrap_part(Block *block, const Place *place,
                                                               Range part)
{
    if (UNLIKELY(!cupy_thread.has_context)) {
        cupy_thread.has_context = true;
        driver_bind_context(place->device);
    }

    uint64_t address = part.offset;
    PyObject *memory = new_memory(address, part.size, place->device);
    if (UNLIKELY(!memory)) {
        python_free(block, place);
        return NULL;
    }
    /* Where the GIL is not the lock, another thread may be changing the neighbours. */
    *cupy_fields(memory) = LIKELY(!runtime_uses_mutex)
                               ? (MemoryFields){block, {block->prev, block->next}}
                               : (MemoryFields){.block = block};
    if (UNLIKELY(!cupy.direct))
        return new_public_pointer(memory);

    /* The collector need not track the pointer, which refers only to a block and so cannot be in a
     * cycle. */
    MemoryPointer *pointer = PyObject_GC_New(MemoryPointer, cupy.pointer_type);
    if (UNLIKELY(!pointer)) {
        Py_DECREF(memory);
        return NULL;
    }
    pointer->vtable = cupy.pointer_vtable;
    pointer->ptr = (intptr_t)address;
    pointer->device_id = place->device;
    pointer->mem = memory;
    return (PyObject *)pointer;
}

PyObject *cupy_wrap(Block *block, const Place *place)
{
    if (UNLIKELY(!block))
        return new_public_pointer(PyObject_CallOneArg(cupy.plain_memory_type, cupy.zero));
    return cupy_wrap_part(block, place, (Range){block_address(block), block->size});
}

void cupy_memory_dealloc(PyObject *memory)
{
    if (LIKELY(cupy.direct)) {
        object_free(memory);
        return;
    }
    cupy.base_type->tp_dealloc(memory);
    if (!PyType_HasFeature(cupy.base_type, Py_TPFLAGS_HEAPTYPE))
        Py_DECREF(cupy_memory_type);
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

/* The memory object is padded to a MemoryPointer's size, so that Python's allocator puts the two
 * side by side. A free reads one and then the other, and so misses the cache once, not twice. */
static int memory_object_size(void)
{
#ifdef Py_GIL_DISABLED
    const size_t collector_header = 0;
#else
    const size_t collector_header = 2 * sizeof(void *);
#endif
    return (int)Py_MAX(cupy.base_type->tp_basicsize + sizeof(MemoryFields),
                       cupy.pointer_type->tp_basicsize + collector_header);
}

static PyObject *memory_field(const char *name)
{
    PyObject *field = PyObject_GetAttrString((PyObject *)cupy.base_type, name);

    if (field && !Py_TYPE(field)->tp_descr_set)
        Py_SETREF(field, PyErr_Format(PyExc_TypeError, "BaseMemory.%s cannot be set", name));
    return field;
}

PyObject *cupy_bind(PyObject *description, PyType_Slot *slots)
{
    PyObject *device, *stream_on, *stream;

    if (cupy_memory_type)
        return PyErr_Format(PyExc_RuntimeError, "the allocator is already bound to CuPy");
    if (!PyArg_ParseTuple(description, "O!O!O(OOO)OOOn", &PyType_Type, &cupy.base_type,
                          &PyType_Type, &cupy.pointer_type, &cupy.plain_memory_type, &device,
                          &stream_on, &stream, &cupy.public_device, &cupy.public_stream,
                          &cupy.find_stream_list, &cupy.default_stream))
        return NULL;
    Py_INCREF(description); /* keeps all of the above alive for good */
    cupy.zero = PyLong_FromLong(0);
    cupy.no_arguments = PyTuple_New(0);
    if (!(cupy.ptr_name = PyUnicode_InternFromString("ptr")) ||
        !(cupy.ptr_field = memory_field("ptr")) || !(cupy.size_field = memory_field("size")) ||
        !(cupy.device_field = memory_field("device_id")))
        return NULL;
    cupy.device = exported(device, "int (int __pyx_skip_dispatch)");
    cupy.stream_on = exported(stream_on, "intptr_t (int)");
    cupy.stream = exported(stream, "intptr_t (void)");

    int matches = layout_matches();
    if (matches < 0)
        return NULL;
    cupy.direct = matches && cupy.device && cupy.stream;

    PyType_Spec spec = {
        .name = "allocator._core.Memory",
        .basicsize = memory_object_size(),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    cupy_memory_type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, (PyObject *)cupy.base_type);
    return cupy_memory_type ? Py_BuildValue("ON", cupy_memory_type, PyBool_FromLong(cupy.direct))
                            : NULL;
}
