/* A stand-in for the CUDA driver and runtime, to preload: two devices of 1 GiB, whose memory is the host's.
 * Copies happen at once, and kernels do nothing. An event is complete unless its stream is stalled. */

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda_runtime_api.h>

enum { PAGE = 2 << 20, TOTAL = 1 << 30, INVALID = 1, FULL = 2, WRONG_HANDLE = 400, NOT_READY = 600, IN_CAPTURE = 900 };

struct CUstream_st { int device, is_stalled, is_destroyed; unsigned long long capture; };
struct CUevent_st { int device; cudaStream_t stream; };
typedef struct { int descriptor, device; atomic_int users; } Page;

static struct CUstream_st default_streams[2];
static atomic_size_t held[2];
static atomic_ullong captures, open_captures;
static _Thread_local int device, depth, stack[8];
static struct { void *_Atomic start; size_t size; int device; Page *page; } mappings[4096];

static cudaStream_t real(cudaStream_t stream) {
    if ((uintptr_t)stream <= 2) return &default_streams[device];
    if (stream->is_destroyed) fputs("a stream is used after it was destroyed\n", stderr), abort();
    return stream;
}

void stand_in_stall(cudaStream_t stream, int is_stalled) { real(stream)->is_stalled = is_stalled; }

static size_t find(const void *address) {
    size_t index = 0;
    while ((uintptr_t)address - (uintptr_t)mappings[index].start >= mappings[index].size) index++;
    return index;
}

static int note(void *start, size_t size, Page *page) {
    size_t index = 0;
    for (void *none = NULL; !atomic_compare_exchange_strong(&mappings[index].start, &none, start); none = NULL) index++;
    mappings[index].size = size, mappings[index].device = device, mappings[index].page = page;
    return 0;
}

static void forget(size_t index) { mappings[index].size = 0, mappings[index].start = NULL; }
static int take(size_t size) { return (held[device] += size) <= TOTAL ? 0 : (held[device] -= size, FULL); }

static Page *new_page(int descriptor, int owner) {
    Page *page = malloc(sizeof *page);
    *page = (Page){descriptor, owner, 1};
    return page;
}

/* The driver */

int cuMemCreate(Page **page) {
    if (take(PAGE)) return FULL;
    *page = new_page(memfd_create("page", MFD_CLOEXEC), device);
    return ftruncate((*page)->descriptor, PAGE);
}

int cuMemRelease(Page *page) {
    if (--page->users) return 0;
    if (page->device >= 0) held[page->device] -= PAGE;
    return close(page->descriptor), free(page), 0;
}

int cuMemAddressReserve(char **base, size_t size) {
    char *start = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *base = start + (-(uintptr_t)start & (PAGE - 1)), start == MAP_FAILED ? FULL : 0;
}

int cuMemMap(void *start, size_t size, size_t offset, Page *page) {
    page->users++;
    return note(mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, page->descriptor, offset), size, page);
}

int cuMemUnmap(void *start, size_t size) {
    Page *page = mappings[find(start)].page;
    forget(find(start));
    mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return cuMemRelease(page);
}

int cuMemAlloc_v2(char **base, size_t size) {
    if (take(size)) return FULL;
    cuMemAddressReserve(base, size);
    return mprotect(*base, size, PROT_READ | PROT_WRITE), note(*base, size, NULL);
}

int cuMemFree_v2(void *base) {
    size_t index = find(base), size = mappings[index].size;
    held[mappings[index].device] -= size;
    return forget(index), munmap(base, size);
}

int cuMemAddressFree(void *base, size_t size) { return munmap(base, size); }
int cuMemRetainAllocationHandle(Page **page, void *address) { return (*page = mappings[find(address)].page)->users++, 0; }
int cuMemExportToShareableHandle(int *descriptor, Page *page) { return *descriptor = dup(page->descriptor), 0; }
int cuMemImportFromShareableHandle(Page **page, size_t descriptor) { return *page = new_page(dup(descriptor), -1), 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = TOTAL - held[device], *total = TOTAL, 0; }
int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = PAGE, 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, 0; }
int cuDeviceCanAccessPeer(int *answer) { return *answer = 1, 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = TOTAL, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 1, 0; }
int cuDevicePrimaryCtxRetain(cudaStream_t *context, int ordinal) { return *context = &default_streams[ordinal], 0; }
int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *is_active) { return *flags = 0, *is_active = ordinal < 2, 0; }
int cuCtxGetCurrent(cudaStream_t *context) { return *context = &default_streams[device], 0; }
int cuCtxPushCurrent_v2(cudaStream_t context) { return stack[depth++] = device, device = context - default_streams, 0; }
int cuCtxPopCurrent_v2(void) { return device = stack[--depth], 0; }
int cuStreamCreate(cudaStream_t *stream) { return (*stream = calloc(1, sizeof **stream))->device = device, 0; }
int cuStreamIsCapturing(cudaStream_t stream, int *status) { return *status = real(stream)->capture != 0, 0; }
int cuEventCreate(cudaEvent_t *event) { return (*event = calloc(1, sizeof **event))->device = device, 0; }
int cuEventQuery(cudaEvent_t event) { return event->stream && event->stream->is_stalled ? NOT_READY : 0; }
int cuEventSynchronize(cudaEvent_t event) { return event->stream ? event->stream->is_stalled = 0 : 0; }

int cuEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->stream = real(stream);
    return (uintptr_t)stream > 2 && stream->device != event->device ? WRONG_HANDLE : 0;
}

/* The runtime */

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    *properties = (struct cudaDeviceProp){.totalGlobalMem = TOTAL, .major = 9, .warpSize = 32, .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048, .multiProcessorCount = 1, .maxGridSize = {1 << 30, 65535, 65535}, .pciBusID = ordinal};
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
        cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = real(stream)->capture;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
cudaError_t cudaGetDevice(int *out) { return *out = device, 0; }
cudaError_t cudaSetDevice(int ordinal) { return device = ordinal, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaDeviceSynchronize(void) { return open_captures ? IN_CAPTURE : 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo_v2(free, total); }
cudaError_t cudaMalloc(void **base, size_t size) { return cuMemAlloc_v2((char **)base, size); }
cudaError_t cudaFree(void *base) { return base ? cuMemFree_v2(base) : 0; }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) { return memmove(to, from, size), 0; }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cuStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return cuStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return stream->is_destroyed = 1, 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { return cuStreamIsCapturing(stream, (int *)status); }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) { return open_captures++, stream->capture = ++captures, 0; }
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return open_captures--, stream->capture = 0, *graph = (cudaGraph_t)stream, 0; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cuEventCreate(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cuEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return cuEventQuery(event); }
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) { return cuEventCreate(event); }

#define ANSWER(code, name) int stand_in_##name(void) __asm__(#name); int stand_in_##name(void) { return code; }
#define DONE(name) ANSWER(0, name)
DONE(cuInit) DONE(cuDeviceGetName) DONE(cuGetErrorString) DONE(cuDevicePrimaryCtxRelease_v2) DONE(cuMemSetAccess)
DONE(cuThreadExchangeStreamCaptureMode) DONE(cuStreamSynchronize) DONE(cuStreamDestroy_v2) DONE(cuEventDestroy_v2)
DONE(cudaGetLastError) DONE(cudaPeekAtLastError) DONE(cudaStreamSynchronize) DONE(cudaStreamWaitEvent) DONE(cudaEventDestroy)
DONE(cudaEventSynchronize) DONE(cudaIpcGetEventHandle) DONE(cudaThreadExchangeStreamCaptureMode) DONE(cudaGraphDestroy)
DONE(cudaGraphInstantiateWithFlags) DONE(cudaGraphExecDestroy) DONE(cudaGraphLaunch) DONE(__cudaLaunchKernel) DONE(__cudaGetKernel)
ANSWER(INVALID, cuCtxGetDevice) ANSWER(INVALID, cuMemAllocManaged) ANSWER(INVALID, cuMemHostAlloc) ANSWER(INVALID, cuMemFreeHost)
ANSWER(INVALID, cuMemsetD8Async) ANSWER(INVALID, cuMemGetAddressRange_v2) ANSWER(INVALID, cuIpcGetMemHandle)
ANSWER(INVALID, cuIpcOpenMemHandle_v2) ANSWER(INVALID, cuIpcCloseMemHandle) ANSWER(INVALID, cuStreamWaitEvent)
