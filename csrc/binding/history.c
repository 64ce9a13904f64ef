#include "core.h"

#include <time.h>

/* The slow path's frames are left out, so that a miss has the same stack as a hit. */
static bool is_own(PyCodeObject *code)
{
    return core.own_folder &&
           PyUnicode_Tailmatch(code->co_filename, core.own_folder, 0, PY_SSIZE_T_MAX, -1) > 0;
}

void backtrace_read(Backtrace *trace, int max_frames)
{
    PyFrameObject *frame = PyThreadState_GetFrame(PyThreadState_Get());

    for (trace->depth = 0; frame && trace->depth < max_frames;) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        if (trace->depth || !is_own(code))
            trace->frames[trace->depth++] = (Frame){code, PyFrame_GetLasti(frame)};
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    PyErr_Clear(); /* a frame object that could not be made only shortens the stack */
}

Stack *stack_intern(History *history, const Backtrace *trace)
{
    size_t bytes = trace->depth * sizeof(Frame);
    uint64_t hash = 0;

    if (!history->capacity || !trace->depth)
        return NULL;
    for (int i = 0; i < trace->depth; i++)
        hash = (hash ^ ((uintptr_t)trace->frames[i].code + trace->frames[i].instruction)) *
               UINT64_C(0x9e3779b97f4a7c15);

    Stack **slot = &history->recent[(hash >> 40) % RECENT_STACKS], *stack = *slot;
    if (!stack || stack->depth != trace->depth || memcmp(stack->frames, trace->frames, bytes)) {
        if (!(stack = PyMem_RawMalloc(sizeof *stack + bytes)))
            return NULL;
        stack->references = 1;
        stack->depth = trace->depth;
        memcpy(stack->frames, trace->frames, bytes);
        for (int i = 0; i < stack->depth; i++)
            Py_INCREF(stack->frames[i].code);
        stack_release(history, *slot);
        *slot = stack;
    }
    stack->references++;
    return stack;
}

void stack_release(History *history, Stack *stack)
{
    if (stack && --stack->references == 0) {
        stack->next_dead = history->dead;
        history->dead = stack;
    }
}

void stacks_destroy(Stack *dead)
{
    while (dead) {
        Stack *stack = dead;
        dead = stack->next_dead;
        for (int i = 0; i < stack->depth; i++)
            Py_DECREF(stack->frames[i].code);
        PyMem_RawFree(stack);
    }
}

void history_append(History *history, Event event)
{
    Event *slot = &history->events[history->written++ % history->capacity];
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    event.time_us = now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
    if (event.stack)
        event.stack->references++;
    stack_release(history, slot->stack);
    *slot = event;
}

Event *history_restart(History *history, Event *events, size_t capacity, int max_frames)
{
    Event *old = history->events;

    for (size_t i = 0; i < history->capacity && i < history->written; i++)
        stack_release(history, old[i].stack);
    for (size_t i = 0; i < RECENT_STACKS; i++) {
        stack_release(history, history->recent[i]);
        history->recent[i] = NULL;
    }
    history->events = events;
    history->capacity = capacity;
    history->written = 0;
    __atomic_store_n(&history->max_frames, capacity ? max_frames : 0, __ATOMIC_RELAXED);
    return old;
}
