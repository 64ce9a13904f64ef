#include "captures.h"
#include "core.h"

Vector open_captures;
static Vector graph_ends, graph_end_captures; /* parallel; the heap reads the first */
static GraphToken *gone;

static bool mark_live_blocks(Place place, Action action, Stack *stack)
{
    uint64_t *capture = vector_push(&graph_end_captures, sizeof *capture);
    Epoch *end = capture ? vector_push(&graph_ends, sizeof *end) : NULL;

    graph_end_captures.count = graph_ends.count;
    if (!end)
        return false;
    *capture = place.capture;
    *end = heap.now++;
    heap.graph_ends = graph_ends.items;
    heap.graph_count = graph_ends.count;
    history_append((Event){action, place.device, .stream = place.stream, .stack = stack});
    return true;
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
    if (!is_open(place.capture, 0) && !mark_live_blocks(place, ACTION_CAPTURE_BEGIN, stack))
        return false;
    OpenCapture *row = vector_push(&open_captures, sizeof *row);
    if (row)
        *row = (OpenCapture){thread_serial(), place.capture, place.device, false};
    return row;
}

bool capture_close(Place place, Stack *stack)
{
    OpenCapture *rows = open_captures.items;

    if (is_open(place.capture, 0) && !mark_live_blocks(place, ACTION_CAPTURE_END, stack))
        return false;
    for (size_t i = open_captures.count; i--;)
        if (rows[i].capture == place.capture)
            rows[i] = rows[--open_captures.count];
    return true;
}

void capture_forget(uint64_t capture)
{
    uint64_t *captures = graph_end_captures.items;
    size_t kept = 0;

    for (size_t i = 0; i < graph_ends.count; i++) {
        heap.graph_ends[kept] = heap.graph_ends[i];
        captures[kept] = captures[i];
        kept += captures[i] != capture;
    }
    heap.graph_count = graph_ends.count = graph_end_captures.count = kept;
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
