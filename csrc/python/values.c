#include "python.h"

Types types;

int convert_size(PyObject *number, void *result)
{
    uint64_t size = *(uint64_t *)result = PyLong_AsUnsignedLongLong(number);

    if (!PyErr_Occurred() && (size == 0 || size > HEAP_SIZE_MAX))
        PyErr_Format(PyExc_ValueError, "the heap has no use for a size of %R", number);
    return !PyErr_Occurred();
}

int convert_place(PyObject *tuple, void *result)
{
    Place *place = result;
    return PyArg_ParseTuple(tuple, "ilk", &place->device, &place->stream, &place->capture);
}

PyObject *place_to_tuple(Place place)
{
    return Py_BuildValue("ilk", place.device, place.stream, place.capture);
}

PyObject *status_to_bool(HeapStatus status)
{
    return status == HEAP_NO_HOST_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == HEAP_OK);
}

static int convert_optional_arena(PyObject *object, void *result)
{
    if (object != Py_None && !Py_IS_TYPE(object, types.arena)) {
        PyErr_Format(PyExc_TypeError, "expected an Arena or None, not %R", object);
        return false;
    }
    *(Arena **)result = object == Py_None ? NULL : ((ArenaObject *)object)->arena;
    return true;
}

int convert_filter(PyObject *tuple, void *result)
{
    Filter *filter = result;
    Place place;

    *filter = (Filter){.blocks.admits = filter_admits};
    if (!PyArg_ParseTuple(tuple, "iO&O&O&kbbb", &filter->reach, convert_place, &place,
                          convert_optional_arena, &filter->blocks.own, convert_optional_arena,
                          &filter->blocks.also, &filter->freed_by, &filter->lends,
                          &filter->exported, &filter->blocks.unmapped))
        return false;
    runtime_lock();
    filter->stream = stream_find(place.device, place.stream);
    runtime_unlock();
    return true;
}

void rows_add(Rows *rows, const int64_t *row, size_t width)
{
    for (size_t i = 0; i < width && !rows->failed; i++) {
        int64_t *number = vector_push(&rows->numbers, sizeof *number);
        if (!(rows->failed = !number))
            *number = row[i];
    }
}

PyObject *rows_to_list(Rows *rows, size_t width)
{
    PyObject *list = rows->failed ? PyErr_NoMemory() : PyList_New(0);

    for (size_t start = 0; list && start < rows->numbers.count; start += width) {
        PyObject *row = PyTuple_New(width);
        for (size_t i = 0; row && i < width; i++) {
            PyObject *number = PyLong_FromLong(((int64_t *)rows->numbers.items)[start + i]);
            if (!number || PyTuple_SetItem(row, i, number) < 0)
                Py_CLEAR(row);
        }
        if (!list_append_new(list, row))
            Py_CLEAR(list);
    }
    host_free(rows->numbers.items);
    return list;
}

bool list_append_new(PyObject *list, PyObject *item)
{
    bool appended = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return appended;
}
