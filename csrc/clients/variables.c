/* Searching the C variables of a loaded library, for what it does not export. */
#include "clients.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    const char *path;
    void (*visit)(void **, void *);
    void *context;
} Walk;

static int walk_library(struct dl_phdr_info *library, size_t UNUSED(size), void *argument)
{
    const ElfW(Phdr) *first = library->dlpi_phdr, *end = first + library->dlpi_phnum;
    const Walk *walk = argument;

    if (strcmp(library->dlpi_name, walk->path))
        return false;
    for (const ElfW(Phdr) *part = first; part < end; part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_W))
            continue;
        uintptr_t start = library->dlpi_addr + part->p_vaddr;
        void **word = (void **)roundup(start, sizeof *word);
        for (; (uintptr_t)(word + 1) <= start + part->p_memsz; word++)
            walk->visit(word, walk->context);
    }
    return true;
}

void library_visit_variables(const char *path, void (*visit)(void **, void *), void *context)
{
    dl_iterate_phdr(walk_library, &(Walk){path, visit, context});
}

/* CuPy up to 14.2 keeps its pinned allocator in a C variable, and has no function that reads it.
 * Calling it could start CUDA, and replacing it could destroy it. So the library's variables are
 * searched for the allocator that is expected. */

typedef struct {
    const PyCFunctionObject *wanted;
    int pipe[2];
    bool found;
} Search;

/* The word may be no address at all, so the kernel does the reading. */
static bool points_to_wanted(const Search *search, uintptr_t word)
{
    PyCFunctionObject seen;
    long count = word && word % sizeof word == 0
                     ? syscall(SYS_write, search->pipe[1], word, sizeof seen)
                     : 0;

    return count > 0 && read(search->pipe[0], &seen, count) == sizeof seen &&
           seen.ob_base.ob_type == search->wanted->ob_base.ob_type &&
           seen.m_ml == search->wanted->m_ml && seen.m_self == search->wanted->m_self;
}

static void check_variable(void **variable, void *context)
{
    Search *search = context;

    search->found = search->found || points_to_wanted(search, (uintptr_t)*variable);
}

PyObject *cupy_is_kept_beside(PyObject *UNUSED(module), PyObject *arguments)
{
    PyCFunctionObject *neighbour;
    struct link_map *library;
    Dl_info ignored;
    Search search = {0};

    if (!PyArg_ParseTuple(arguments, "O!O!", &PyCFunction_Type, &search.wanted, &PyCFunction_Type,
                          &neighbour))
        return NULL;
    if (pipe(search.pipe))
        return PyErr_SetFromErrno(PyExc_OSError);
    if (dladdr1(neighbour->m_ml, &ignored, (void **)&library, RTLD_DL_LINKMAP))
        library_visit_variables(library->l_name, check_variable, &search);
    close(search.pipe[0]);
    close(search.pipe[1]);
    return PyBool_FromLong(search.found);
}
