/* The libraries that allocate from the pools. */
#ifndef ALLOCATOR_CLIENTS_H
#define ALLOCATOR_CLIENTS_H

#include "../python/python.h"

/* cupy_insides.c: the layout of CuPy's objects, and its current device and stream. */

extern PyTypeObject *cupy_memory_type;
/* Makes `cupy_memory_type` with these slots. Returns that type, and whether CuPy's layout is as
 * expected. */
PyObject *cupy_bind(PyObject *description, PyType_Slot *);
/* Finds the current device, stream and capture. Returns false with an error set if that fails. */
bool cupy_current_place(Place *);
/* Works like `cupy_current_place`, but first checks the shortcut to the current stream. */
bool cupy_checked_place(Place *);
/* Works like `cupy_current_place`, but for the given device. */
bool cupy_place_on(Place *, int device);
/* Returns the key of the stream that CuPy means by a handle. Handle 0 means its default stream. */
int64_t cupy_key(intptr_t handle);
int cupy_device(void);
/* Finds the current place without setting an error, or making a driver call that could be
 * forbidden. */
void cupy_place_in_destructor(Place *, int device);
/* Returns a MemoryPointer that owns the block, which is NULL for zero bytes. On failure the block
 * is freed. A thread's first block gives the thread a context, as CuPy's call of cudaMalloc
 * would. */
PyObject *cupy_wrap(Block *, const Place *);
/* Works like `cupy_wrap`, but the pointer covers only these addresses of the block. */
PyObject *cupy_wrap_part(Block *, const Place *, Range);
/* What a memory object has beyond CuPy's fields. */
typedef struct {
    Block *block;
    const Block *neighbours[2]; /* as they were when the block was served; only ever prefetched */
} MemoryFields;
MemoryFields *cupy_fields(PyObject *memory);
void cupy_memory_dealloc(PyObject *memory);

/* variables.c */

/* Calls `visit` for each aligned word of the writable data of the library loaded from `path`. */
void library_visit_variables(const char *path, void (*visit)(void **, void *), void *context);
/* Takes two built-in functions. Says whether the library that defines the second has a C variable
 * that refers to a function equal to the first. */
PyObject *cupy_is_kept_beside(PyObject *module, PyObject *arguments);

/* cupy_peers.c */

extern PyMethodDef cupy_peer_functions[];

/* torch_errors.c */

/* Takes the addresses of the C++ symbols. Returns false with an error set if that fails. */
bool torch_errors_bind(PyObject *symbols);
/* Returns a new c10::Error, which the caller must then throw. */
void *torch_error_new(const char *message);
_Noreturn void torch_throw(void *error, bool out_of_memory);

/* cupy_streams.c, cupy.c, cupy_pinned.c, torch.c, plain.c */

extern PyType_Spec malloc_spec, stream_method_spec, watcher_spec, pinned_spec;
/* Tells the runtime the thread's current streams, and gives the current device's. */
bool cupy_report_streams(Place *);
extern PyMethodDef cupy_functions[], pinned_functions[], torch_functions[], plain_functions[];

#endif
