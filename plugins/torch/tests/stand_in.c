/* A stand-in for the CUDA driver and runtime, to preload: two devices of 1 GiB, whose memory is the host's.
 * Copies happen at once, and kernels do nothing. A stream can be stalled, until something waits for it.
 * It aborts where the driver would crash: on a stream that is destroyed, and in a forked child. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda_runtime_api.h>

enum { PAGE = 2 << 20, TOTAL = 1 << 30, INVALID = 1, FULL = 2, WRONG_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600 };
enum { IN_CAPTURE = 900, CAPTURE_RUINED = 901, CAPTURED_EVENT = 907 };

enum { HOST_NODE = 3, ON_HOST = -2 };

/* Stalls are numbered from 1. An event waits for those up to `stall`: of its stream or, with none, of its device. */
struct CUstream_st { int device, stall, is_destroyed, is_ruined; unsigned long long capture; cudaStream_t next; };
struct CUevent_st { int device, stall, is_captured; cudaStream_t stream; };
typedef struct { int descriptor, device; atomic_int users; size_t size; } Page;
typedef struct { unsigned kind; int device; unsigned flags; } Access;
typedef struct { int process, descriptor; size_t size; } Shared;

static struct CUstream_st default_streams[2] = {{0, .next = &default_streams[1]}, {1}};
static _Atomic cudaStream_t streams = default_streams;
static atomic_size_t held[2];
static atomic_ullong captures;
static atomic_int stalls, owner;
static _Thread_local int device, depth, stack[8];
static struct { void *_Atomic start; size_t size; int device, descriptor, peers; Page *page; } mappings[1 << 14];

atomic_int stand_in_device_waits, stand_in_stream_waits, stand_in_access_calls;
void (*stand_in_before_capture)(void);

static void crash_if(int has_crashed, const char *why) { if (has_crashed) fprintf(stderr, "%s\n", why), abort(); }
static int check_process(void) { return crash_if(owner && owner != getpid(), "CUDA is used in a forked child"), 0; }

static cudaStream_t real(cudaStream_t stream) {
    check_process();
    if ((uintptr_t)stream <= 2) return &default_streams[device];
    return crash_if(stream->is_destroyed, "a stream is used after it was destroyed"), stream;
}

void stand_in_stall(cudaStream_t stream, int is_stalled) { real(stream)->stall = is_stalled ? ++stalls : 0; }

/* What asks about the whole device ruins its captures. */
static int ruin_captures(void) {
    int code = 0;
    for (cudaStream_t each = streams; each; each = each->next)
        if (each->capture && each->device == device) each->is_ruined = 1, code = IN_CAPTURE;
    return code;
}

/* Whether the event is not complete yet. If it `waits`, it then is. */
static int is_behind(const struct CUevent_st *event, int waits) {
    int is_behind = 0;
    for (cudaStream_t each = streams; each; each = each->next) {
        if ((event->stream ? each != event->stream : each->device != event->device) || each->stall > event->stall) continue;
        is_behind |= each->stall != 0;
        if (waits) each->stall = 0;
    }
    return is_behind;
}

static int wait_for_device(void) { return stand_in_device_waits++, is_behind(&(struct CUevent_st){device, stalls}, 1), 0; }

/* The index of the mapping that has `address`, or -1. */
static int find(const void *address) {
    int index = 0, count = sizeof mappings / sizeof *mappings;
    while (index < count && (uintptr_t)address - (uintptr_t)mappings[index].start >= mappings[index].size) index++;
    return index < count ? index : -1;
}

static int note(void *start, size_t size, Page *page, int descriptor) {
    size_t index = 0;
    for (void *none = NULL; !atomic_compare_exchange_strong(&mappings[index].start, &none, start); none = NULL) index++;
    mappings[index].size = size, mappings[index].device = device, mappings[index].page = page;
    return mappings[index].descriptor = descriptor, mappings[index].peers = 0;
}

/* A bit for each device that has been given access to the page. */
int stand_in_peers(void *address) { return mappings[find(address)].peers; }

static void forget(size_t index) { mappings[index].size = 0, mappings[index].start = NULL; }
static int take(size_t size) { return owner = getpid(), (held[device] += size) <= TOTAL ? 0 : (held[device] -= size, FULL); }

static Page *new_page(int descriptor, int owner) {
    Page *page = malloc(sizeof *page);
    *page = (Page){descriptor, owner, 1};
    return page;
}

/* The driver */

int cuMemCreate(Page **page, size_t size, const unsigned *properties) {
    int is_host = properties[2] == HOST_NODE;
    if (!is_host && take(size)) return FULL;
    *page = new_page(memfd_create("page", MFD_CLOEXEC), is_host ? ON_HOST : device);
    return ftruncate((*page)->descriptor, (*page)->size = size);
}

int cuMemRelease(Page *page) {
    if (--page->users) return 0;
    if (page->device >= 0) held[page->device] -= page->size;
    return close(page->descriptor), free(page), 0;
}

int cuMemAddressReserve(char **base, size_t size) {
    char *start = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *base = start + (-(uintptr_t)start & (PAGE - 1)), start == MAP_FAILED ? FULL : 0;
}

int cuMemMap(void *start, size_t size, size_t offset, Page *page) {
    page->users++;
    note(mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, page->descriptor, offset), size, page, -1);
    if (page->device == ON_HOST) mappings[find(start)].device = ON_HOST;
    return page->device == ON_HOST && getenv("STAND_IN_PAGES_NOT_INHERITED") ? madvise(start, size, MADV_DONTFORK) : 0;
}

int cuMemUnmap(void *start, size_t size) {
    Page *page = mappings[find(start)].page;
    forget(find(start));
    mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return cuMemRelease(page);
}

static int map_file(char **base, size_t size, int descriptor) {
    cuMemAddressReserve(base, size);
    return note(mmap(*base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0), size, NULL, descriptor);
}

static int unmap_file(void *base) {
    size_t index = find(base), size = mappings[index].size;
    return wait_for_device(), close(mappings[index].descriptor), forget(index), munmap(base, size);
}

int cuMemAlloc_v2(char **base, size_t size) {
    if (take(size)) return FULL;
    int descriptor = memfd_create("region", MFD_CLOEXEC);
    return ftruncate(descriptor, size) || map_file(base, size, descriptor);
}

int cuMemFree_v2(void *base) { return held[mappings[find(base)].device] -= mappings[find(base)].size, unmap_file(base); }

int cuMemGetAddressRange_v2(void **base, size_t *size, void *address) {
    int index = find(address);
    return index < 0 ? NOT_FOUND : (*base = mappings[index].start, *size = mappings[index].size, 0);
}

int cuIpcGetMemHandle(Shared *handle, void *base) {
    int index = find(base);
    return mappings[index].page ? INVALID : (*handle = (Shared){getpid(), mappings[index].descriptor, mappings[index].size}, 0);
}

int cuMemSetAccess(char *start, size_t size, const Access *list, size_t count) {
    for (size_t offset = 0; offset < size; offset += PAGE)
        for (size_t index = 0; index < count; index++) mappings[find(start + offset)].peers |= !!list[index].flags << list[index].device;
    return stand_in_access_calls++, 0;
}

int cuMemHostRegister_v2(void *start, size_t size) { return owner = getpid(), note(start, size, NULL, -1), mappings[find(start)].device = ON_HOST, 0; }
int cuMemHostUnregister(void *start) { return forget(find(start)), wait_for_device(); }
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
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute != 134, 0; }
int cuDevicePrimaryCtxRetain(cudaStream_t *context, int ordinal) { return *context = &default_streams[ordinal], 0; }
int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *is_active) { return *flags = 0, *is_active = ordinal < 2, 0; }
int cuCtxGetCurrent(cudaStream_t *context) { return *context = &default_streams[device], 0; }
int cuCtxPushCurrent_v2(cudaStream_t context) { return stack[depth++] = device, device = context - default_streams, 0; }
int cuCtxPopCurrent_v2(void) { return device = stack[--depth], 0; }
int cuThreadExchangeStreamCaptureMode(void) { return check_process(); }
int cuStreamIsCapturing(cudaStream_t stream, int *status) { return *status = real(stream)->capture != 0, 0; }
int cuStreamDestroy_v2(cudaStream_t stream) { return stream->is_destroyed = 1, 0; }
int cuStreamEndCapture(cudaStream_t stream) { return stream->capture = 0, stream->is_ruined ? CAPTURE_RUINED : 0; }
int cuEventCreate(cudaEvent_t *event) { return (*event = calloc(1, sizeof **event))->device = device, 0; }
int cuEventSynchronize(cudaEvent_t event) { return is_behind(event, 1), 0; }

int cuStreamCreate(cudaStream_t *stream) {
    (*stream = calloc(1, sizeof **stream))->device = device;
    while (!atomic_compare_exchange_strong(&streams, &(*stream)->next, *stream)) {}
    return 0;
}

int cuStreamBeginCapture_v2(cudaStream_t stream) {
    if (stand_in_before_capture) stand_in_before_capture();
    return stream->is_ruined = 0, stream->capture = ++captures, 0;
}

int cuEventQuery(cudaEvent_t event) {
    if (event->is_captured) return event->stream->is_ruined = 1, CAPTURED_EVENT;
    return is_behind(event, 0) ? NOT_READY : 0;
}

int cuEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->stream = real(stream), event->stall = stalls, event->is_captured = event->stream->capture != 0;
    return (uintptr_t)stream > 2 && stream->device != event->device ? WRONG_HANDLE : 0;
}

#ifndef OLD_DRIVER
int cuCtxRecordEvent(cudaStream_t context, cudaEvent_t event) { return *event = (struct CUevent_st){context->device, stalls}, ruin_captures(); }
#endif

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
cudaError_t cudaGetDevice(int *out) { return *out = device, check_process(); }
cudaError_t cudaSetDevice(int ordinal) { return device = ordinal, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaDeviceSynchronize(void) { return check_process(), ruin_captures() ? IN_CAPTURE : wait_for_device(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }
cudaError_t cudaDeviceCanAccessPeer(int *answer, int from, int to) { return cuDeviceCanAccessPeer(answer); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo_v2(free, total); }
cudaError_t cudaMalloc(void **base, size_t size) { return cuMemAlloc_v2((char **)base, size); }
cudaError_t cudaFree(void *base) { return base ? cuMemFree_v2(base) : 0; }
cudaError_t cudaHostGetDevicePointer(void **on_device, void *address, unsigned flags) { return *on_device = address, 0; }
cudaError_t cudaFreeHost(void *base) { return unmap_file(base); }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) { return memmove(to, from, size), 0; }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cuStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return cuStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cuStreamDestroy_v2(stream); }
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *id) { return *id = (uintptr_t)real(stream), 0; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return real(stream)->stall ? NOT_READY : 0; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return real(stream), stand_in_stream_waits++, 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { return cuStreamIsCapturing(stream, (int *)status); }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) { return cuStreamBeginCapture_v2(stream); }
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return *graph = (cudaGraph_t)stream, cuStreamEndCapture(stream); }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cuEventCreate(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cuEventRecord(event, stream); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cuEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return cuEventQuery(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cuEventSynchronize(event); }
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *base) { return memset(handle, 0, sizeof *handle), cuIpcGetMemHandle((Shared *)handle, base); }
cudaError_t cudaIpcCloseMemHandle(void *base) { return unmap_file(base); }

cudaError_t cudaHostAlloc(void **base, size_t size, unsigned flags) {
    cuMemAddressReserve((char **)base, size);
    return cuMemHostRegister_v2(mmap(*base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0), size);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    int index = find(address);
    attributes->type = index < 0 ? cudaMemoryTypeUnregistered : mappings[index].device == ON_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    return 0;
}

cudaError_t cudaIpcOpenMemHandle(void **base, cudaIpcMemHandle_t handle, unsigned flags) {
    Shared shared;
    char path[64];
    memcpy(&shared, &handle, sizeof shared), sprintf(path, "/proc/%d/fd/%d", shared.process, shared.descriptor);
    return map_file((char **)base, shared.size, open(path, O_RDWR));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) { return cuEventCreate(event); }

#define ANSWER(code, name) int stand_in_##name(void) __asm__(#name); int stand_in_##name(void) { return code; }
#define DONE(name) ANSWER(0, name)
DONE(cuInit) DONE(cuDeviceGetName) DONE(cuGetErrorString) DONE(cuDevicePrimaryCtxRelease_v2) DONE(cuStreamSynchronize)
DONE(cuEventDestroy_v2) DONE(cudaGetLastError) DONE(cudaPeekAtLastError) DONE(cudaStreamSynchronize) DONE(cudaEventDestroy)
DONE(cudaIpcGetEventHandle) DONE(cudaThreadExchangeStreamCaptureMode) DONE(cudaGraphDestroy) DONE(cudaDeviceEnablePeerAccess)
DONE(cudaGraphInstantiateWithFlags) DONE(cudaGraphExecDestroy) DONE(cudaGraphLaunch) DONE(__cudaLaunchKernel) DONE(__cudaGetKernel)
ANSWER(INVALID, cuCtxGetDevice) ANSWER(INVALID, cuMemAllocManaged) ANSWER(INVALID, cuMemHostAlloc) ANSWER(INVALID, cuMemFreeHost)
ANSWER(INVALID, cuMemsetD8Async) ANSWER(INVALID, cuIpcOpenMemHandle_v2) ANSWER(INVALID, cuIpcCloseMemHandle)
ANSWER(INVALID, cuStreamWaitEvent)
