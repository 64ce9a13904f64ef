#include "history.h"

#include <time.h>

History history;

Stack *stack_retain(Stack *stack)
{
    if (stack)
        stack->references++;
    return stack;
}

void stack_release(Stack *stack)
{
    if (stack && --stack->references == 0) {
        stack->next_dead = history.dead;
        STORE(history.dead, stack);
    }
}

static void add_to_tallies(const Event *event)
{
    for (Tally *tally = history.tallies; tally; tally = tally->next) {
        if (event->stack->thread != tally->thread || event->stack->period < tally->since ||
            event->device != tally->device || (tally->pool_id && event->pool_id != tally->pool_id))
            continue;
        if (event->action == ACTION_ALLOC) {
            tally->allocations++;
            tally->bytes += heap_round(event->size);
            tally->peak = tally->bytes > tally->peak ? tally->bytes : tally->peak;
        } else if (event->action == ACTION_FREE_REQUESTED) {
            tally->bytes -= heap_round(event->size);
        }
    }
}

void history_remove_tally(Tally *tally)
{
    Tally **link = &history.tallies;

    while (*link && *link != tally)
        link = &(*link)->next;
    if (*link)
        *link = tally->next;
}

void history_append(Event event)
{
    struct timespec now;

    if (!history.capacity)
        return;
    Event *slot = &history.events[history.written++ % history.capacity];
    clock_gettime(CLOCK_REALTIME, &now);
    event.time_us = now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
    stack_retain(event.stack);
    stack_release(slot->stack);
    *slot = event;
    if (event.stack)
        add_to_tallies(&event);
}

void history_queue_free(uint64_t address)
{
    uint64_t *slot = history.is_traced ? vector_push(&history.freed, sizeof *slot) : NULL;

    if (slot)
        *slot = address;
}

size_t history_oldest(void)
{
    bool wrapped = history.written - history.started > history.capacity;
    return wrapped ? history.written - history.capacity : history.started;
}

bool history_restart(size_t capacity)
{
    Event *events = capacity ? host_allocate(capacity, sizeof *events) : NULL;

    if (capacity && !events)
        return false;
    for (size_t i = history_oldest(); i < history.written; i++)
        stack_release(history.events[i % history.capacity].stack);
    host_free(history.events);
    history.events = events;
    history.capacity = capacity;
    history.started = history.written;
    return true;
}
