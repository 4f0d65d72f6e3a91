/* A stand-in for the CUDA driver, with four devices, of which the last can reach no other. It has
 * virtual memory with nothing behind it, and remembers who may use each page. */

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 2 << 20, PAGES = 1 << 16, INVALID = 1, FULL = 2, UNSUPPORTED = 801, CAPTURED_EVENT = 907 };
enum { HOST_NODE = 3, CPU = 7, NEAREST_NODE = 134, HOST_PAGES = 141 };
static const uintptr_t BASE = (uintptr_t)1 << 60;

struct properties { unsigned kind, handle_types, location_kind; int device; void *windows; unsigned char compression, rdma; };
struct access { unsigned location_kind; int device; unsigned flags; };

static struct { int is_mapped; unsigned users; size_t size, allocated; } pages[PAGES];
static size_t reserved;
static _Thread_local void *current;
int stand_in_handles, stand_in_without_rdma, stand_in_calls_until_access_fails;
/* The node of the last page of host memory, and one that has no room. */
int stand_in_node = -1, stand_in_full_node = -1;
int stand_in_lacks_host_pages, stand_in_registered, stand_in_untouched;

/* A bit for each device that may use the page, or -1 if it is not mapped. */
int stand_in_users(uintptr_t address) {
    size_t page = (address - BASE) / PAGE;
    return pages[page].is_mapped ? (int)pages[page].users : -1;
}

int cuMemCreate(uint64_t *memory, size_t size, const struct properties *properties) {
    if (properties->location_kind == HOST_NODE && properties->device == stand_in_full_node) return FULL;
    if (properties->location_kind == HOST_NODE && (stand_in_node = properties->device) > 7) return INVALID;
    stand_in_without_rdma += !properties->rdma;
    stand_in_handles++;
    return (*memory = size) % PAGE ? INVALID : 0;
}

/* A handle is its size. As in the driver, it is mapped and unmapped only whole. */
int cuMemMap(uintptr_t start, size_t size, size_t offset, uint64_t memory) {
    size_t first = (start - BASE) / PAGE;
    for (size_t page = first; page < first + size / PAGE; page++) if (pages[page].is_mapped++) return INVALID;
    return (pages[first].size = size) == memory && !offset ? 0 : UNSUPPORTED;
}

int cuMemUnmap(uintptr_t start, size_t size) {
    size_t first = (start - BASE) / PAGE;
    if (pages[first].size != size) return INVALID;
    for (size_t page = first; page < first + size / PAGE; page++) pages[page].is_mapped = pages[page].users = pages[page].size = 0;
    return 0;
}

int cuMemSetAccess(uintptr_t start, size_t size, const struct access *list, size_t count) {
    if (stand_in_calls_until_access_fails && !--stand_in_calls_until_access_fails) return INVALID;
    for (size_t page = (start - BASE) / PAGE; page < (start - BASE + size) / PAGE; page++) {
        for (size_t index = 0; index < count; index++) {
            int is_host = list[count - 1].location_kind == HOST_NODE;
            if (!pages[page].is_mapped || (list[index].device == 3 && !is_host)) return INVALID;
            unsigned bit = 1u << (list[index].location_kind == HOST_NODE ? CPU : list[index].device);
            pages[page].users = list[index].flags ? pages[page].users | bit : pages[page].users & ~bit;
        }
    }
    return 0;
}

int cuMemAddressReserve(uintptr_t *base, size_t size) {
    *base = BASE + reserved;
    return (reserved += size) <= (size_t)PAGES * PAGE ? 0 : FULL;
}

int cuMemAlloc_v2(uintptr_t *base, size_t size) {
    int code = cuMemAddressReserve(base, size);
    return code ? code : (pages[(*base - BASE) / PAGE].allocated = size, 0);
}

/* Zero unless `cuMemAlloc` has returned that address. */
size_t stand_in_allocation_size(uintptr_t start) { return (start - BASE) % PAGE ? 0 : pages[(start - BASE) / PAGE].allocated; }
int cuMemFree_v2(uintptr_t base) { return pages[(base - BASE) / PAGE].allocated = 0; }

int cuMemHostRegister_v2(char *start, size_t size) {
    unsigned char is_resident;
    for (size_t offset = 0; offset < size; offset += getpagesize())
        stand_in_untouched += mincore(start + offset, 1, &is_resident) || !(is_resident & 1);
    return stand_in_registered++, 0;
}

int cuMemRelease(void) { return stand_in_handles-- ? 0 : INVALID; }
int cuDeviceGetCount(int *count) { return *count = 4, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceCanAccessPeer(int *answer, int device, int peer) { return *answer = device != 3 && peer != 3, 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = (size_t)8 << 30, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = (size_t)8 << 30, 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute == HOST_PAGES ? !stand_in_lacks_host_pages : attribute != NEAREST_NODE, 0; }
int cuMemHostUnregister(void) { return stand_in_registered-- ? 0 : INVALID; }
int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = PAGE, 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = pages, 0; }
int cuCtxGetCurrent(void **context) { return *context = current, 0; }
int cuCtxPushCurrent_v2(void *context) { return current = context, 0; }
int cuCtxPopCurrent_v2(void) { return current = NULL, 0; }

/* Another thread draws the stream into a capture just before a record; one that has ended just after, if this is 2. */
int stand_in_capture_at_record, stand_in_is_ruined;
static int is_capturing, is_captured;
int cuStreamIsCapturing(void *stream, int *status) { return *status = is_capturing, 0; }
int cuEventRecord(void) { return is_captured = stand_in_capture_at_record, is_capturing = is_captured == 1, 0; }
int cuEventQuery(void) { return stand_in_is_ruined |= is_capturing, is_captured ? CAPTURED_EVENT : 0; }

#define ANSWER(code, name) int name(void) { return code; }
ANSWER(0, cuInit) ANSWER(0, cuDeviceGetName) ANSWER(0, cuGetErrorString) ANSWER(0, cuMemAddressFree)
ANSWER(0, cuDevicePrimaryCtxRelease_v2) ANSWER(0, cuThreadExchangeStreamCaptureMode) ANSWER(0, cuEventCreate)
