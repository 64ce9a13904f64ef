/* The floor: an allocator that looks up the device and the stream, builds CuPy's two objects, and
 * does nothing else. No allocator that CuPy can call is faster by much. */
#include <Python.h>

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
    BaseMemory *mem;
} MemoryPointer;

enum { COLLECTOR_HEADER = 16 };

static MemoryPointer *model;
static int (*current_device)(int skip_dispatch);
static intptr_t (*current_stream)(int device);

static PyObject *allocate(PyObject *module, PyObject *size)
{
    int device = current_device(0);
    /* Padded as the allocator's is, so that the two objects lie side by side. */
    BaseMemory *memory = PyObject_Malloc(sizeof(MemoryPointer) + COLLECTOR_HEADER);
    MemoryPointer *pointer = PyObject_GC_New(MemoryPointer, Py_TYPE(model));

    (void)module;
    if (!memory || !pointer)
        abort();
    PyObject_Init((PyObject *)memory, Py_TYPE(model->mem));
    memory->ptr = pointer->ptr = current_stream(device) + 512;
    memory->size = PyLong_AsSize_t(size);
    memory->device_id = pointer->device_id = device;
    pointer->vtable = model->vtable;
    pointer->mem = memory;
    return (PyObject *)pointer;
}

static void *open_capsule(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
}

PyObject *floor_allocator(PyObject *pointer_to_copy, PyObject *device, PyObject *stream)
{
    static PyMethodDef method = {"malloc", allocate, METH_O, NULL};

    model = (MemoryPointer *)Py_NewRef(pointer_to_copy);
    current_device = open_capsule(device);
    current_stream = open_capsule(stream);
    return PyCFunction_New(&method, NULL);
}
