/* The part of CUDA's runtime that PyTorch needs for memory, streams and graphs, passed on to the
 * simulated driver. Load it before PyTorch. PyTorch's kernels are skipped.
 *
 * Runtime and driver agree on the status codes and handles used here, and every argument fits a
 * 64-bit word, so CUDA's headers are not needed. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t Word;
typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word);

enum { VERSION = 13000, MULTIPROCESSORS = 132 };

static _Thread_local int current_device;

static Function find(const char *name)
{
    int (*get)(const char *, Function *, int, uint64_t, int *) =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuGetProcAddress_v2");
    Function function = NULL;

    get(name, &function, VERSION, 0, NULL);
    return function;
}

static int call(Function *known, const char *name, const Word *w)
{
    if (!*known && !(*known = find(name))) {
        fprintf(stderr, "the simulated driver has no %s\n", name);
        abort();
    }
    return (*known)(w[0], w[1], w[2], w[3], w[4], w[5], w[6]);
}

#define DRIVER(name, ...) \
    ({ \
        static Function known; \
        call(&known, #name, (Word[7]){__VA_ARGS__}); \
    })

static int skip(void)
{
    return 0;
}

/* Devices */

int cudaSetDevice(int device)
{
    Word context;
    int status = DRIVER(cuInit) ?: DRIVER(cuDevicePrimaryCtxRetain, (Word)&context, device);

    current_device = status ? current_device : device;
    return status ?: DRIVER(cuCtxSetCurrent, context);
}

int cudaGetDevice(int *device)
{
    *device = current_device;
    return 0;
}

int cudaGetDeviceCount(int *count)
{
    return DRIVER(cuInit) ?: DRIVER(cuDeviceGetCount, (Word)count);
}

/* How cudaDeviceProp begins, in CUDA 13. */
typedef struct {
    char name[256], uuid[16], luid[8];
    unsigned luid_node_mask;
    size_t total_memory, shared_memory;
    int registers, warp_size;
    size_t pitch;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int multiprocessors;
} Properties;

int cudaGetDeviceProperties(Properties *properties, int device)
{
    *properties = (Properties){"Simulated GPU", .warp_size = 32, .major = 9,
                               .multiprocessors = MULTIPROCESSORS};
    return DRIVER(cuDeviceTotalMem, (Word)&properties->total_memory, device);
}

int cudaDriverGetVersion(int *version)
{
    return DRIVER(cuDriverGetVersion, (Word)version);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -1;
    return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, Function *function, unsigned version,
                                     uint64_t flags, int *result)
{
    (void)version, (void)flags;
    /* PyTorch insists on finding functions that it never calls here. */
    *function = find(name) ?: (strstr(name, "cuLogs") ? (void *)skip : (void *)abort);
    if (result)
        *result = 0;
    return 0;
}

/* Calls that differ from the driver's only in their names, and in making a context first */

static int have_context(void)
{
    Word context = 0;

    DRIVER(cuCtxGetCurrent, (Word)&context);
    return context ? 0 : cudaSetDevice(current_device);
}

#define FORWARD(runtime_name, ...) \
    int runtime_name(Word a, Word b, Word c, Word d, Word e, Word f, Word g) \
    { \
        (void)a, (void)b, (void)c, (void)d, (void)e; \
        (void)f, (void)g; \
        return have_context() ?: DRIVER(__VA_ARGS__); \
    }

static Word context_of(int device)
{
    Word context = 0;

    DRIVER(cuDevicePrimaryCtxRetain, (Word)&context, device);
    return context;
}

int cudaDeviceCanAccessPeer(int *answer, int device, int peer)
{
    return DRIVER(cuDeviceCanAccessPeer, (Word)answer, device, peer);
}

FORWARD(cudaDeviceEnablePeerAccess, cuCtxEnablePeerAccess, context_of(a), b)
FORWARD(cudaMemcpyPeerAsync, cuMemcpyPeerAsync, a, context_of(b), c, context_of(d), e, f)
FORWARD(cudaMalloc, cuMemAlloc, a, b)
FORWARD(cudaFree, cuMemFree, a)
FORWARD(cudaMemGetInfo, cuMemGetInfo, a, b)
FORWARD(cudaMemcpyAsync, cuMemcpyAsync, a, b, c, e)
FORWARD(cudaDeviceSynchronize, cuCtxSynchronize, 0)
FORWARD(cudaStreamCreateWithPriority, cuStreamCreate, a, b)
FORWARD(cudaStreamQuery, cuStreamQuery, a)
FORWARD(cudaStreamSynchronize, cuStreamSynchronize, a)
FORWARD(cudaStreamWaitEvent, cuStreamWaitEvent, a, b, c)
FORWARD(cudaEventCreateWithFlags, cuEventCreate, a, b)
FORWARD(cudaEventRecord, cuEventRecord, a, b)
FORWARD(cudaEventRecordWithFlags, cuEventRecord, a, b)
FORWARD(cudaEventQuery, cuEventQuery, a)
FORWARD(cudaEventSynchronize, cuEventSynchronize, a)
FORWARD(cudaEventDestroy, cuEventDestroy, a)
FORWARD(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, a)
FORWARD(cudaStreamBeginCapture, cuStreamBeginCapture, a, b)
FORWARD(cudaStreamEndCapture, cuStreamEndCapture, a, b)
FORWARD(cudaStreamIsCapturing, cuStreamIsCapturing, a, b)
FORWARD(cudaStreamGetCaptureInfo, cuStreamGetCaptureInfo, a, b, c, d, e, f, g)
FORWARD(cudaGraphGetNodes, cuGraphGetNodes, a, b, c)
FORWARD(cudaGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, a, b, c)
FORWARD(cudaGraphLaunch, cuGraphLaunch, a, b)
FORWARD(cudaGraphDestroy, cuGraphDestroy, a)
FORWARD(cudaGraphExecDestroy, cuGraphExecDestroy, a)

int cudaGetLastError(void) __attribute__((alias("skip")));
int cudaLaunchKernel(void) __attribute__((alias("skip")));
int __cudaLaunchKernel(void) __attribute__((alias("skip")));
int __cudaGetKernel(void) __attribute__((alias("skip")));
int __cudaPushCallConfiguration(void) __attribute__((alias("skip")));
int __cudaPopCallConfiguration(void) __attribute__((alias("skip")));
