/* A GPU that only hands out addresses. Preloaded, it stands in for the part of CUDA's runtime and
 * driver that PyTorch's caching allocator calls. No memory lies behind the addresses.
 *
 * Runtime and driver agree on the two status codes used here, and their handles and pointers are
 * all 64 bits wide, so CUDA's headers are not needed. */

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)
#define PAGE (2 * MIB)
#define SMALL_UNIT 512
#define FIRST_ADDRESS ((uint64_t)1 << 40)
#define DRIVER_VERSION 13000
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };

/* How cudaDeviceProp begins, in CUDA 12 and 13. */
struct device_properties {
    char name[256];
    char uuid[16];
    char luid[8];
    unsigned luid_node_mask;
    size_t total_memory;
};

struct allocation {
    uint64_t address;
    size_t size;
};

static size_t capacity, used_bytes, peak_bytes;
static uint64_t next_address = FIRST_ADDRESS;

/* Every cudaMalloc since the last reset. Addresses only rise, so this is sorted. */
static struct allocation *allocations;
static size_t allocation_count;

/* ---- What the benchmark sees, through ctypes ---- */

/* Every memory call since the last reset, with the arguments that its price depends on. */
struct call {
    const char *name;
    uint64_t address;
    size_t size;
} *model_calls;
size_t model_call_count;

/* Start again with an empty device of this size. Returns the bytes that were still in use.
 * Addresses are not reused, since PyTorch keeps a range that it reserved but could not map. */
size_t model_reset(size_t new_capacity)
{
    size_t leaked = used_bytes;
    capacity = new_capacity;
    used_bytes = peak_bytes = allocation_count = model_call_count = 0;
    return leaked;
}

size_t model_peak_bytes(void)
{
    return peak_bytes;
}

/* ---- Memory ---- */

static void record(const char *name, uint64_t address, size_t size)
{
    static size_t room;
    if (model_call_count == room) {
        room = 2 * room + 1024;
        model_calls = realloc(model_calls, room * sizeof *model_calls);
        if (model_calls == NULL)
            abort();
    }
    model_calls[model_call_count++] = (struct call){name, address, size};
}

static size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

static int take_memory(size_t size)
{
    if (size > capacity - used_bytes)
        return OUT_OF_MEMORY;
    used_bytes += size;
    if (used_bytes > peak_bytes)
        peak_bytes = used_bytes;
    return SUCCESS;
}

static uint64_t take_addresses(size_t size)
{
    uint64_t address = next_address;
    next_address += round_up(size, PAGE);
    return address;
}

static int compare_addresses(const void *key, const void *element)
{
    uint64_t wanted = *(const uint64_t *)key;
    uint64_t found = ((const struct allocation *)element)->address;
    return (wanted > found) - (wanted < found);
}

int cudaMalloc(uint64_t *address, size_t size)
{
    record(__func__, 0, size);
    size = round_up(size, size > MIB ? PAGE : SMALL_UNIT);
    if (take_memory(size) != SUCCESS)
        return OUT_OF_MEMORY;
    allocations = realloc(allocations, (allocation_count + 1) * sizeof *allocations);
    if (allocations == NULL)
        abort();
    *address = take_addresses(size);
    allocations[allocation_count++] = (struct allocation){*address, size};
    return SUCCESS;
}

int cudaFree(uint64_t address)
{
    if (address == 0)
        return SUCCESS;
    struct allocation *allocation =
        bsearch(&address, allocations, allocation_count, sizeof *allocations, compare_addresses);
    if (allocation == NULL)
        abort();
    record(__func__, address, allocation->size);
    used_bytes -= allocation->size;
    return SUCCESS;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    record(__func__, 0, 0);
    *free_bytes = capacity - used_bytes;
    *total_bytes = capacity;
    return SUCCESS;
}

/* ---- Virtual memory. Functions leave out the trailing arguments that they ignore. ---- */

static int cuMemAddressReserve(uint64_t *address, size_t size)
{
    record(__func__, 0, size);
    *address = take_addresses(size);
    return SUCCESS;
}

static int cuMemAddressFree(void)
{
    record(__func__, 0, 0);
    return SUCCESS;
}

/* A handle is its own size, which is all that releasing it needs. */
static int cuMemCreate(uint64_t *handle, size_t size)
{
    record(__func__, 0, size);
    if (take_memory(size) != SUCCESS)
        return OUT_OF_MEMORY;
    *handle = size;
    return SUCCESS;
}

static int cuMemRelease(uint64_t handle)
{
    record(__func__, 0, handle);
    used_bytes -= handle;
    return SUCCESS;
}

static int cuMemMap(uint64_t address, size_t size)
{
    record(__func__, address, size);
    return SUCCESS;
}

static int cuMemUnmap(uint64_t address, size_t size)
{
    record(__func__, address, size);
    return SUCCESS;
}

static int cuMemSetAccess(uint64_t address, size_t size)
{
    record(__func__, address, size);
    return SUCCESS;
}

static int cuMemGetAllocationGranularity(size_t *granularity)
{
    *granularity = PAGE;
    return SUCCESS;
}

/* ---- One idle device, with no capture under way ---- */

static int succeed(void)
{
    return SUCCESS;
}

static int answer_zero(int *answer)
{
    *answer = 0;
    return SUCCESS;
}

int cudaGetLastError(void) __attribute__((alias("succeed")));
int cudaSetDevice(void) __attribute__((alias("succeed")));
int cudaDeviceSynchronize(void) __attribute__((alias("succeed")));
int cudaStreamSynchronize(void) __attribute__((alias("succeed")));
int cudaThreadExchangeStreamCaptureMode(void) __attribute__((alias("succeed")));
int cudaGetDevice(int *device) __attribute__((alias("answer_zero")));

int cudaGetDeviceCount(int *count)
{
    *count = 1;
    return SUCCESS;
}

int cudaDriverGetVersion(int *version)
{
    *version = DRIVER_VERSION;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    (void)device;
    *flags = 0;
    *active = 1;
    return SUCCESS;
}

int cudaGetDeviceProperties(struct device_properties *properties)
{
    *properties = (struct device_properties){.name = "Model device", .total_memory = capacity};
    return SUCCESS;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = *greatest = 0;
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status)
{
    (void)stream;
    return answer_zero(status);
}

int cudaStreamGetCaptureInfo(void *stream, int *status)
{
    return cudaStreamIsCapturing(stream, status);
}

/* ---- How PyTorch finds the driver ---- */

typedef void (*function)(void);

#define ENTRY(name) {#name, (function)name}

static const struct {
    const char *name;
    function address;
} driver[] = {
    ENTRY(cuMemAddressReserve),
    ENTRY(cuMemAddressFree),
    ENTRY(cuMemCreate),
    ENTRY(cuMemRelease),
    ENTRY(cuMemMap),
    ENTRY(cuMemUnmap),
    ENTRY(cuMemSetAccess),
    ENTRY(cuMemGetAllocationGranularity),
    {"cuDeviceGet", (function)answer_zero},
    {"cuDeviceGetAttribute", (function)answer_zero},
    {"cuLogsRegisterCallback", (function)succeed},
    {"cuLogsUnregisterCallback", (function)succeed},
};

int cudaGetDriverEntryPointByVersion(const char *name, function *address, unsigned version,
                                     unsigned long long flags, int *result)
{
    (void)version, (void)flags;
    /* PyTorch insists on finding functions that its allocator never calls. */
    *address = abort;
    for (size_t i = 0; i < COUNT(driver); i++)
        if (strcmp(driver[i].name, name) == 0)
            *address = driver[i].address;
    return result ? answer_zero(result) : SUCCESS;
}
