#include "captures.h"
#include "core.h"

Vector open_captures;
static GraphToken *gone;

static void log_capture(Place place, Action action, Stack *stack)
{
    heap.now++;
    history_append((Event){action, place.device, .stream = place.stream, .stack = stack});
}

static bool is_open(uint64_t capture, int64_t on_thread)
{
    const OpenCapture *rows = open_captures.items;

    for (size_t i = 0; i < open_captures.count; i++)
        if (rows[i].capture == capture && (!on_thread || rows[i].thread == on_thread))
            return true;
    return false;
}

bool capture_open(Place place, Stack *stack)
{
    if (is_open(place.capture, thread_serial()))
        return true;
    if (!is_open(place.capture, 0))
        log_capture(place, ACTION_CAPTURE_BEGIN, stack);
    OpenCapture *row = vector_push(&open_captures, sizeof *row);
    if (row)
        *row = (OpenCapture){thread_serial(), place.capture, place.device, false};
    return row;
}

void capture_close(Place place, Stack *stack)
{
    OpenCapture *rows = open_captures.items;

    if (is_open(place.capture, 0))
        log_capture(place, ACTION_CAPTURE_END, stack);
    for (size_t i = open_captures.count; i--;)
        if (rows[i].capture == place.capture)
            rows[i] = rows[--open_captures.count];
}

void capture_scan_on_free(uint64_t capture)
{
    OpenCapture *rows = open_captures.items;

    for (size_t i = 0; i < open_captures.count; i++)
        rows[i].scans_on_free |= rows[i].capture == capture;
}

void graph_gone(void *payload)
{
    GraphToken *token = payload;

    token->next = LOAD(gone);
    while (!__atomic_compare_exchange_n(&gone, &token->next, token, true, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED))
        continue;
}

GraphToken *graphs_take_gone(void)
{
    return __atomic_exchange_n(&gone, NULL, __ATOMIC_ACQUIRE);
}
