/* PyTorch's C++ exceptions, made and thrown from C. All that this relies on is the Itanium C++ ABI,
 * and a few symbols that PyTorch and the C++ library export. */
#include "clients.h"

/* Room for objects whose layout is not known here. Today they take 32 and 136 bytes. */
enum { STRING_ROOM = 128, ERROR_ROOM = 1024 };

typedef struct {
    const char *function, *file;
    uint32_t line;
} SourceLocation;

typedef void (*Destructor)(void *);

/* In the order of `_NAMES` in allocator/_clients/torch/symbols.py. */
static struct {
    void *(*allocate_exception)(size_t);
    void (*throw_exception)(void *, const void *type, Destructor) __attribute__((noreturn));
    void (*construct_string)(void *, const char *, const void *allocator);
    Destructor destroy_string;
    void (*construct_error)(void *, SourceLocation, void *string);
    const void *error_type, *out_of_memory_type;
} cxx;

bool torch_errors_bind(PyObject *symbols)
{
    return PyArg_ParseTuple(symbols, "nnnnnnn", &cxx.allocate_exception, &cxx.throw_exception,
                            &cxx.construct_string, &cxx.destroy_string, &cxx.construct_error,
                            &cxx.error_type, &cxx.out_of_memory_type);
}

void *torch_error_new(const char *message)
{
    _Alignas(max_align_t) char string[STRING_ROOM];
    const char stateless_allocator = 0;

    cxx.construct_string(string, message, &stateless_allocator);
    void *error = cxx.allocate_exception(ERROR_ROOM);
    cxx.construct_error(error, (SourceLocation){__func__, __FILE__, __LINE__}, string);
    cxx.destroy_string(string);
    return error;
}

/* c10::OutOfMemoryError adds nothing to c10::Error, and not every release exports its constructor.
 * So the object is always a c10::Error, and a `catch` goes by the type that it is thrown as. */
void torch_throw(void *error, bool out_of_memory)
{
    const Destructor *virtual_table = *(Destructor **)error;

    cxx.throw_exception(error, out_of_memory ? cxx.out_of_memory_type : cxx.error_type,
                        virtual_table[0]);
}
