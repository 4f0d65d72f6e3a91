// A program of Unified Runtime that knows nothing of subpool.
//
//   client check        allocates every type of memory, and prints what the runtime and UMF say of it
//   client WORKLOAD     prints the nanoseconds for a pair, and peak reserved over peak live bytes

#define _GNU_SOURCE
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <umf/experimental/ctl.h>
#include <umf/memory_pool.h>
#include <unified-runtime/ur_api.h>

#define MIB ((size_t)1 << 20)
#define CHECK(truth) ((truth) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #truth), exit(1)))
#define OK(call) CHECK((call) == 0)

static ur_device_handle_t device;
static ur_context_handle_t context;

static void open_device(void) {
    ur_adapter_handle_t adapters[8];
    ur_platform_handle_t platform;
    uint32_t count, found = 0;
    OK(urLoaderInit(0, NULL));
    OK(urAdapterGet(8, adapters, &count));
    for (uint32_t index = 0; index < count && !found; index++) urPlatformGet(adapters[index], 1, &platform, &found);
    CHECK(found);
    OK(urDeviceGet(platform, UR_DEVICE_TYPE_GPU, 1, &device, NULL));
    OK(urContextCreate(1, &device, NULL, &context));
}

static ur_result_t allocate(ur_usm_type_t type, ur_usm_pool_handle_t pool, size_t size, uint32_t align, void **ptr) {
    ur_usm_desc_t desc = {UR_STRUCTURE_TYPE_USM_DESC, NULL, 0, align};
    if (type == UR_USM_TYPE_HOST) return urUSMHostAlloc(context, &desc, pool, size, ptr);
    return (type == UR_USM_TYPE_DEVICE ? urUSMDeviceAlloc : urUSMSharedAlloc)(context, device, &desc, pool, size, ptr);
}

static umf_memory_pool_handle_t pool_of(void *ptr) {
    umf_memory_pool_handle_t pool;
    OK(umfPoolByPtr(ptr, &pool));
    return pool;
}

// What the pool's provider has given, now or at its peak.
static size_t provided(umf_memory_pool_handle_t pool, const char *path) {
    umf_memory_provider_handle_t provider;
    size_t bytes;
    OK(umfPoolGetMemoryProvider(pool, &provider));
    OK(umfCtlGet(path, &bytes, sizeof bytes, provider));
    return bytes;
}

// Prints the pool's name, and whether it keeps a block of each size once that is freed.
static void check_type(const char *label, ur_usm_type_t type, ur_usm_pool_handle_t own) {
    void *blocks[300];
    for (size_t index = 0; index < 300; index++) {
        uint32_t align = 1u << index % 13;
        ur_usm_type_t said;
        OK(allocate(type, own, 1 + index * index, align, &blocks[index]));
        OK(urUSMGetMemAllocInfo(context, blocks[index], UR_USM_ALLOC_INFO_TYPE, sizeof said, &said, NULL));
        CHECK(said == type && (uintptr_t)blocks[index] % align == 0);
        if (type != UR_USM_TYPE_DEVICE) memset(blocks[index], index, 1 + index * index);
    }
    const char *name;
    size_t usable = 0;
    umf_memory_pool_handle_t pool = pool_of(blocks[0]);
    OK(umfPoolGetName(pool, &name));
    umfPoolMallocUsableSize(pool, blocks[0], &usable);
    printf("%s %s smallest=%zu", label, name, usable);
    for (size_t index = 0; index < 300; index++) {
        CHECK(type == UR_USM_TYPE_DEVICE || ((unsigned char *)blocks[index])[index * index] == (unsigned char)index);
        OK(urUSMFree(context, blocks[index]));
    }
    for (size_t size = MIB; size <= 16 * MIB; size *= 16) {
        OK(allocate(type, own, size, 0, blocks));
        size_t before = provided(pool, "umf.provider.by_handle.{}.stats.allocated_memory");
        OK(urUSMFree(context, blocks[0]));
        int is_kept = provided(pool, "umf.provider.by_handle.{}.stats.allocated_memory") == before;
        printf(" %zuM=%s", size / MIB, is_kept ? "kept" : "released");
    }
    printf(" huge=%d\n", allocate(type, own, (size_t)1 << 50, 0, blocks));
}

static void check(void) {
    check_type("host", UR_USM_TYPE_HOST, NULL);
    check_type("device", UR_USM_TYPE_DEVICE, NULL);
    check_type("shared", UR_USM_TYPE_SHARED, NULL);
    ur_usm_pool_limits_desc_t limits = {UR_STRUCTURE_TYPE_USM_POOL_LIMITS_DESC, NULL, 8 * MIB, 65536};
    ur_usm_pool_desc_t desc = {UR_STRUCTURE_TYPE_USM_POOL_DESC, &limits, 0};
    ur_usm_pool_handle_t own;
    OK(urUSMPoolCreate(context, &desc, &own));
    check_type("own", UR_USM_TYPE_DEVICE, own);
    OK(urUSMPoolRelease(own));
}

// Keeps `count` blocks of device memory live, of log-uniform sizes, and replaces them at random.
static void measure(size_t count, double least, double most, size_t pairs) {
    void **blocks = calloc(count, sizeof *blocks);
    size_t steps = count + 2 * pairs, live = 0, peak = 0, *held = calloc(count, sizeof *held);
    struct { size_t slot, size; } *script = calloc(steps, sizeof *script);
    for (size_t step = 0; step < steps; step++) {
        size_t slot = step < count ? step : (size_t)lrand48() % count, size = least * pow(most / least, drand48());
        script[step].slot = slot, script[step].size = size;
        live += size - held[slot], held[slot] = size, peak = live > peak ? live : peak;
    }
    struct timespec start, end;
    for (size_t step = 0; step < steps; step++) {
        if (step == count + pairs) clock_gettime(CLOCK_MONOTONIC, &start);
        void **block = &blocks[script[step].slot];
        if (*block) OK(urUSMFree(context, *block));
        OK(urUSMDeviceAlloc(context, device, NULL, NULL, script[step].size, block));
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    double nanoseconds = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
    size_t reserved = provided(pool_of(blocks[0]), "umf.provider.by_handle.{}.stats.peak_memory");
    printf("%.0f %.3f\n", nanoseconds / pairs, (double)reserved / peak);
    for (size_t slot = 0; slot < count; slot++) OK(urUSMFree(context, blocks[slot]));
    free(blocks), free(held), free(script);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    open_device();
    if (!strcmp(arguments[1], "check")) check();
    else if (!strcmp(arguments[1], "small")) measure(1000, 256, 256, 500000);
    else if (!strcmp(arguments[1], "mixed")) measure(10000, 8, 32 << 10, 500000);
    else if (!strcmp(arguments[1], "large")) measure(1000, 64 << 10, 64 * MIB, 50000);
    else CHECK(!"the workload is known");
    // Many programs end without this, and so does the check.
    if (strcmp(arguments[1], "check")) OK(urContextRelease(context));
}
