/* A stack holds code objects and instruction offsets, never frames, so it keeps no array alive. */
#include "python.h"

enum { RECENT_STACKS = 4096 };

typedef struct {
    PyCodeObject *code;
    intptr_t instruction;
} Frame;

typedef struct {
    Stack head;
    PyObject *label, *note; /* None if it has none */
    int depth;
    Frame frames[];
} PythonStack;

bool records_stacks;
static int max_frames;
static PyObject *label_variable;
static PyObject *own_folders;        /* where the slow path's source files are */
static Stack *recent[RECENT_STACKS]; /* by hash, so that a loop shares one copy of each stack */

/* The slow path's frames are left out, so that a miss has the same stack as a hit. */
static bool is_own(const PyCodeObject *code)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(own_folders); i++)
        if (PyUnicode_Tailmatch(code->co_filename, PyTuple_GET_ITEM(own_folders, i), 0,
                                PY_SSIZE_T_MAX, -1) > 0)
            return true;
    return false;
}

static int read_frames(Frame *frames, int most)
{
    PyFrameObject *frame = PyThreadState_GetFrame(PyThreadState_Get());
    int depth = 0;

    while (frame && depth < most) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        if (depth || !is_own(code))
            frames[depth++] = (Frame){code, PyFrame_GetLasti(frame)};
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    PyErr_Clear(); /* a frame object that could not be made only shortens the stack */
    return depth;
}

/* Needs the lock. */
static Stack *stack_new(const PythonStack *model, const Frame *frames)
{
    PythonStack *stack = host_allocate(1, sizeof *stack + model->depth * sizeof *frames);

    if (!stack)
        return NULL;
    *stack = *model;
    Py_INCREF(stack->label);
    Py_INCREF(stack->note);
    for (int i = 0; i < stack->depth; i++)
        Py_INCREF((stack->frames[i] = frames[i]).code);
    return &stack->head;
}

/* Needs the lock. */
static Stack *stack_shared(const PythonStack *model, const Frame *frames)
{
    uint64_t hash = (uintptr_t)model->label + model->head.thread;

    for (int i = 0; i < model->depth; i++)
        hash = (hash * UINT64_C(0x9e3779b97f4a7c15)) ^
               ((uintptr_t)frames[i].code + frames[i].instruction);
    Stack **slot = &recent[(hash * UINT64_C(0x9e3779b97f4a7c15) >> 40) % RECENT_STACKS];
    const PythonStack *known = (PythonStack *)*slot;

    if (!known || known->head.thread != model->head.thread ||
        known->head.period != model->head.period || known->label != model->label ||
        known->depth != model->depth ||
        memcmp(known->frames, frames, model->depth * sizeof *frames)) {
        stack_release(*slot);
        *slot = stack_retain(stack_new(model, frames));
    }
    return *slot;
}

Stack *stack_with_note(PyObject *note)
{
    Frame frames[MAX_FRAMES];
    PythonStack model = {.head.thread = thread_serial(), .note = note};

    if (!LOAD(records_stacks))
        return NULL;
    model.depth = read_frames(frames, LOAD(max_frames));
    if (PyContextVar_Get(label_variable, Py_None, &model.label) < 0) {
        PyErr_Clear();
        return NULL;
    }
    runtime_lock();
    model.head.period = history.period;
    Stack *stack = stack_retain((note == Py_None ? stack_shared : stack_new)(&model, frames));
    runtime_unlock();
    Py_DECREF(model.label);
    return stack;
}

Stack *stack_of_caller(void)
{
    return stack_with_note(Py_None);
}

PyObject *stack_to_tuple(const Stack *head)
{
    const PythonStack *stack = (const PythonStack *)head;
    PyObject *frames = PyList_New(0);

    for (int i = 0; frames && i < stack->depth; i++) {
        Frame frame = stack->frames[i];
        int line = PyCode_Addr2Line(frame.code, (int)frame.instruction);
        if (!list_append_new(
                frames, Py_BuildValue("OiO", frame.code->co_filename, line, frame.code->co_name)))
            Py_CLEAR(frames);
    }
    return Py_BuildValue("NOOlk", frames, stack->label, stack->note, head->thread, head->period);
}

void stacks_collect(void)
{
    runtime_lock();
    Stack *dead = history.dead;
    STORE(history.dead, NULL);
    runtime_unlock();
    while (dead) {
        PythonStack *stack = (PythonStack *)dead;
        dead = dead->next_dead;
        for (int i = 0; i < stack->depth; i++)
            Py_DECREF(stack->frames[i].code);
        Py_DECREF(stack->label);
        Py_DECREF(stack->note);
        host_free(stack);
    }
}

void stack_drop(Stack *stack)
{
    runtime_lock();
    stack_release(stack);
    runtime_unlock();
}

static PyObject *set_history(PyObject *UNUSED(module), PyObject *arguments)
{
    Py_ssize_t capacity;
    int frames;
    PyObject *folders, *labels;

    if (!PyArg_ParseTuple(arguments, "niO!O!", &capacity, &frames, &PyTuple_Type, &folders,
                          &PyContextVar_Type, &labels))
        return NULL;
    if (capacity < 0 || frames < 0 || frames > MAX_FRAMES)
        return PyErr_Format(PyExc_ValueError, "the history's bounds are out of range");
    runtime_lock();
    own_folders = own_folders ? own_folders : Py_NewRef(folders);
    label_variable = label_variable ? label_variable : Py_NewRef(labels);
    bool restarted = history_restart(capacity);
    for (size_t i = 0; restarted && i < RECENT_STACKS; recent[i++] = NULL)
        stack_release(recent[i]);
    if (restarted) {
        STORE(max_frames, frames);
        STORE(records_stacks, capacity != 0);
    }
    runtime_unlock();
    stacks_collect();
    return restarted ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

PyMethodDef stack_functions[] = {{"set_history", set_history, METH_VARARGS, NULL}, {NULL}};
