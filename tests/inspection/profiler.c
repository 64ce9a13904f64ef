/* A profiler, as NVTX loads one from NVTX_INJECTION64_PATH. It prints each event as a line. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { CALLBACKS = 1, DOMAIN_MODULE = 5 };
enum { MARK = 1, RANGE_START = 2, RANGE_END = 3, REGISTER_STRING = 10, CREATE_DOMAIN = 12 };

typedef struct {
    uint32_t version_and_size, category, color_type, color, payload_type, reserved;
    int64_t payload;
    int32_t message_type;
    const char *message;
} Event;

typedef struct {
    size_t size;
    int (*get_table)(int module, void ****table, unsigned *length);
} Callbacks;

static const char *create_domain(const char *name)
{
    return strdup(name);
}

static const char *register_string(const char *domain, const char *text)
{
    return strdup(text);
}

static void mark(const char *domain, const Event *event)
{
    dprintf(1, "%s: %s %lld\n", domain, event->message, (long long)event->payload);
}

static const char *start_range(const char *domain, const Event *event)
{
    dprintf(1, "%s: start %s\n", domain, event->message);
    return event->message;
}

static void end_range(const char *domain, const char *range)
{
    dprintf(1, "%s: end %s\n", domain, range);
}

int InitializeInjectionNvtx2(const Callbacks *(*get_exports)(uint32_t))
{
    void ***table;
    unsigned length;

    if (!get_exports(CALLBACKS)->get_table(DOMAIN_MODULE, &table, &length))
        return 0;
    *table[MARK] = mark;
    *table[RANGE_START] = start_range;
    *table[RANGE_END] = end_range;
    *table[REGISTER_STRING] = register_string;
    *table[CREATE_DOMAIN] = create_domain;
    return 1;
}
