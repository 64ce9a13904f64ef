/* The libraries that allocate from the pools. */
#ifndef ALLOCATOR_CLIENTS_H
#define ALLOCATOR_CLIENTS_H

#include "../python/python.h"

/* cupy_insides.c: the layout of CuPy's objects, and its current device and stream. */

extern PyTypeObject *cupy_memory_type;
/* Makes that type, with these slots. Returns whether the insides are as expected. */
PyObject *cupy_bind(PyObject *description, PyType_Slot *);
/* False with an error set. */
bool cupy_current_place(Place *);
/* The same, after checking the shortcut to the current stream. */
bool cupy_checked_place(Place *);
/* The same, for any device. */
bool cupy_place_on(Place *, int device);
/* The key of the stream that CuPy means by a handle, which for 0 is its default one. */
int64_t cupy_key(intptr_t handle);
int cupy_device(void);
/* Sets no error, and asks the driver nothing where that could be forbidden. */
void cupy_place_in_destructor(Place *, int device);
/* A MemoryPointer that owns `block`, which is NULL for zero bytes. On failure it is freed.
 * A thread's first block leaves it with a context, as CuPy's call of cudaMalloc would. */
PyObject *cupy_wrap(Block *, const Place *);
/* The same, for only these addresses of a block. */
PyObject *cupy_wrap_part(Block *, const Place *, Range);
/* What a memory object has beyond CuPy's fields. */
typedef struct {
    Block *block;
    const Block *neighbours[2]; /* when it was served; only ever prefetched */
} MemoryFields;
MemoryFields *cupy_fields(PyObject *memory);
void cupy_memory_dealloc(PyObject *memory);
/* Takes two built-in functions. Says whether a C variable of the library that defines the second
 * refers to one that equals the first. */
PyObject *cupy_is_kept_beside(PyObject *module, PyObject *arguments);

/* cupy_peers.c */

extern PyMethodDef cupy_peer_functions[];

/* torch_errors.c */

/* False with an error set. */
bool torch_errors_bind(PyObject *symbols);
/* A c10::Error, which must then be thrown. */
void *torch_error_new(const char *message);
_Noreturn void torch_throw(void *error, bool out_of_memory);

/* cupy_streams.c, cupy.c, cupy_pinned.c, torch.c, plain.c */

extern PyType_Spec malloc_spec, stream_method_spec, watcher_spec, pinned_spec;
/* Tells the runtime the thread's current streams, and gives the current device's. */
bool cupy_report_streams(Place *);
extern PyMethodDef cupy_functions[], pinned_functions[], torch_functions[], plain_functions[];

#endif
