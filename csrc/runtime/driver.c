#include "driver.h"

enum { INVALID_DEVICE = 101, INVALID_CONTEXT = 201, CAPTURE_IMPLICIT = 906, MODE_RELAXED = 2 };

Driver driver;
static void *contexts[MAX_DEVICES];

bool driver_is_capturing(int64_t key)
{
    uint64_t capture;
    int state;

    if (!key)
        return driver.is_capturing(STREAM_LEGACY, &state) == CAPTURE_IMPLICIT;
    driver_capture(handle_of(key), &capture, NULL);
    return capture;
}

bool driver_has_context(int device)
{
    unsigned flags;
    int active;

    return LOAD(contexts[device]) || driver.context_state(device, &flags, &active) || active;
}

/* It pushes a context, because switching back with cudaSetDevice would create one on a device that
 * the program may never have used. */
static int push_primary_context(int device)
{
    if (device >= MAX_DEVICES)
        return INVALID_DEVICE;
    void *context = LOAD(contexts[device]);
    int status = context ? 0 : driver.retain_primary_context(&context, device);
    if (status)
        return status;
    STORE(contexts[device], context);
    return driver.push_context(context);
}

void driver_bind_context(int device)
{
    int current;

    if (driver.current_device(&current) == INVALID_CONTEXT)
        push_primary_context(device);
}

int driver_enter(int device, DriverState *state)
{
    int current, status = 0;

    if (device >= 0 && (driver.current_device(&current) || current != device))
        state->pushed = !(status = push_primary_context(device));
    state->mode = MODE_RELAXED;
    if (!status)
        state->relaxed = !(status = driver.exchange_capture_mode(&state->mode));
    return status;
}

int driver_leave(DriverState *state)
{
    void *context;
    int mode_status = state->relaxed ? driver.exchange_capture_mode(&state->mode) : 0;
    int context_status = state->pushed ? driver.pop_context(&context) : 0;

    *state = (DriverState){0};
    return mode_status ? mode_status : context_status;
}
