/* Uses the plug-in through Intel's libumf, as an adapter would. scripts/umf-test builds and runs it. */

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <umf/experimental/ctl.h>
#include <umf/memory_pool.h>
#include <umf/memory_provider_gpu.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/providers/provider_os_memory.h>

#include "subpool_umf.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == UMF_RESULT_SUCCESS)

enum { PAGE = 4096, MIB = 1 << 20 };

/* A provider whose memory crashes whoever touches it, and is aligned to 4 KiB and no more. */

static _Atomic size_t sealed_bytes;
static umf_result_t sealed_failure;
static int32_t sealed_native_error;
static const char *sealed_is_called = "sealed";

static umf_result_t sealed_initialize(const void *params, void **provider) {
    *provider = &sealed_failure;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_finalize(void *provider) { return UMF_RESULT_SUCCESS; }

static umf_result_t sealed_alloc(void *provider, size_t size, size_t alignment, void **ptr) {
    if (sealed_failure != UMF_RESULT_SUCCESS) {
        return sealed_failure;
    }
    char *start = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        return UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    int is_odd_page = (uintptr_t)start / PAGE % 2;
    munmap(is_odd_page ? start + (size + PAGE - 1) / PAGE * PAGE : start, PAGE);
    *ptr = is_odd_page ? start : start + PAGE;
    sealed_bytes += size;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_free(void *provider, void *ptr, size_t size) {
    sealed_bytes -= size;
    return munmap(ptr, size) == 0 ? UMF_RESULT_SUCCESS : UMF_RESULT_ERROR_INVALID_ARGUMENT;
}

static umf_result_t sealed_last_error(void *provider, const char **message, int32_t *code) {
    *message = "sealed", *code = sealed_native_error;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_line(void *provider, size_t *size) {
    *size = 64;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_step(void *provider, size_t *size) {
    *size = PAGE;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_best_page(void *provider, size_t wanted, size_t *size) {
    return sealed_step(provider, size);
}

static umf_result_t sealed_min_page(void *provider, const void *ptr, size_t *size) {
    return sealed_step(provider, size);
}

static umf_result_t sealed_name(void *provider, const char **name) {
    *name = sealed_is_called;
    return UMF_RESULT_SUCCESS;
}

static umf_usm_memory_type_t sealed_type = UMF_MEMORY_TYPE_DEVICE;

static umf_result_t sealed_property(void *provider, const void *ptr, umf_memory_property_id_t id, void *value) {
    memcpy(value, &sealed_type, sizeof sealed_type);
    return UMF_RESULT_SUCCESS;
}

static umf_result_t sealed_property_size(void *provider, umf_memory_property_id_t id, size_t *size) {
    *size = sizeof sealed_type;
    return UMF_RESULT_SUCCESS;
}

static const umf_memory_provider_ops_t SEALED = {
    .version = UMF_PROVIDER_OPS_VERSION_CURRENT,
    .initialize = sealed_initialize,
    .finalize = sealed_finalize,
    .alloc = sealed_alloc,
    .free = sealed_free,
    .get_last_native_error = sealed_last_error,
    .get_recommended_page_size = sealed_best_page,
    .get_min_page_size = sealed_min_page,
    .get_name = sealed_name,
    .get_cache_line_size = sealed_line,
    .ext_get_allocation_properties = sealed_property,
    .ext_get_allocation_properties_size = sealed_property_size,
};

static umf_memory_provider_handle_t sealed, os;

typedef const umf_memory_pool_ops_t *ops_t;
typedef umf_memory_pool_handle_t pool_t;

static pool_t create(ops_t ops, umf_memory_provider_handle_t provider, const void *params) {
    pool_t pool;
    OK(umfPoolCreate(ops, provider, params, UMF_POOL_CREATE_FLAG_NONE, &pool));
    return pool;
}

static size_t counter(pool_t pool, const char *path) {
    size_t value;
    OK(umfCtlGet(path, &value, sizeof value, pool));
    return value;
}

#define USED(pool) counter(pool, "umf.pool.by_handle.{}.stats.used_memory")
#define RESERVED(pool) counter(pool, "umf.pool.by_handle.{}.stats.reserved_memory")

static void pointers_lead_to_their_pool_and_tag(ops_t ops) {
    pool_t pools[] = {create(ops, os, NULL), create(ops, sealed, NULL)};
    for (int i = 0; i < 2; i++) {
        OK(umfPoolSetTag(pools[i], &pools[i], NULL));
    }
    for (size_t size = 1; size < 64 * MIB; size = 3 * size + 1) {
        pool_t *pool = &pools[size % 2], found;
        char *ptr = umfPoolMalloc(*pool, size);
        void *tag;
        size_t usable;
        CHECK(ptr && (uintptr_t)ptr % (size > 8 ? 16 : 8) == 0);
        OK(umfPoolByPtr(ptr + size - 1, &found));
        OK(umfPoolGetTag(found, &tag));
        OK(umfPoolMallocUsableSize(found, ptr, &usable));
        CHECK(found == *pool && tag == pool && usable >= size && USED(found) == usable);
        OK(umfFree(ptr));
        CHECK(USED(found) == 0);
    }
    const char *name, *default_name;
    OK(umfPoolGetName(pools[0], &name));
    OK(ops->get_name(NULL, &default_name));
    CHECK(strncmp(name, "subpool_", 8) == 0 && strcmp(name, default_name) == 0);
    OK(umfPoolDestroy(pools[0]));
    OK(umfPoolDestroy(pools[1]));
}

static void trim_keeps_what_it_is_told_to(ops_t ops) {
    pool_t pool = create(ops, sealed, NULL);
    OK(umfPoolFree(pool, umfPoolMalloc(pool, 64)));
    OK(umfPoolFree(pool, umfPoolMalloc(pool, 3 * MIB)));
    OK(umfPoolTrimMemory(pool, MIB));
    CHECK(sealed_bytes >= MIB && RESERVED(pool) == sealed_bytes);
    OK(umfPoolTrimMemory(pool, 0));
    CHECK(sealed_bytes == 0);
    OK(umfPoolDestroy(pool));
}

static void calloc_and_realloc_need_cpu_access(ops_t ops) {
    pool_t pool = create(ops, sealed, NULL);
    CHECK(!umfPoolCalloc(pool, 1, 8) && !umfPoolRealloc(pool, NULL, 8));
    CHECK(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_NOT_SUPPORTED);
    OK(umfPoolDestroy(pool));

    subpool_umf_params_t params = SUBPOOL_UMF_PARAMS_INIT;
    params.cpu_accessible = 1;
    pool = create(ops, os, &params);
    OK(umfPoolFree(pool, memset(umfPoolMalloc(pool, 100), 0xff, 100)));
    char *ptr = umfPoolCalloc(pool, 25, 4), zeros[100] = {0};
    CHECK(ptr && memcmp(ptr, zeros, 100) == 0 && !umfPoolCalloc(pool, SIZE_MAX / 2, 4));
    strcpy(ptr, "kept");
    for (size_t size = 5 * MIB; size > 5; size /= 7) {
        CHECK((ptr = umfPoolRealloc(pool, ptr, size)) && strcmp(ptr, "kept") == 0);
    }
    CHECK(!umfPoolRealloc(pool, ptr, SIZE_MAX) && strcmp(ptr, "kept") == 0);
    CHECK(!umfPoolRealloc(pool, ptr, 0) && USED(pool) == 0);
    OK(umfPoolDestroy(pool));
}

static void bad_input_gets_a_code(ops_t ops) {
    subpool_umf_params_t params = SUBPOOL_UMF_PARAMS_INIT, unsized = {0};
    pool_t pool;
    params.smallest_class = 100;
    CHECK(umfPoolCreate(ops, sealed, &params, 0, &pool) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    CHECK(umfPoolCreate(ops, sealed, &unsized, 0, &pool) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    params.smallest_class = 512;
    params.max_size = MIB;
    pool = create(ops, sealed, &params);

    sealed_failure = UMF_RESULT_ERROR_USER_SPECIFIC;
    CHECK(!umfPoolMalloc(pool, 8) && umfPoolGetLastAllocationError(pool) == sealed_failure);
    sealed_failure = UMF_RESULT_SUCCESS;
    CHECK(!umfPoolMalloc(pool, 2 * MIB) && !umfPoolMalloc(pool, SIZE_MAX));
    CHECK(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY);
    CHECK(!umfPoolAlignedMalloc(pool, 8, 24));
    CHECK(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_INVALID_ALIGNMENT);
    CHECK(!umfPoolMalloc(pool, 0));
    OK(umfPoolFree(pool, NULL));

    char *ptr = umfPoolMalloc(pool, 8);
    size_t value;
    CHECK(USED(pool) == 512 && umfPoolFree(pool, ptr + 8) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    OK(umfPoolFree(pool, ptr));
    CHECK(umfPoolFree(pool, ptr) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    CHECK(umfCtlGet("umf.pool.by_handle.{}.nothing", &value, sizeof value, pool) != 0);
    OK(umfPoolDestroy(pool));
}

/* Returns how many blocks were misaligned, overlapped another, left their pool or would not go. */
static int faults_with_large_alignments(pool_t pool) {
    enum { COUNT = 64 + 6 * 8 };
    struct {
        char *ptr;
        size_t size;
    } blocks[COUNT];
    int faults = 0;
    for (int i = 0; i < COUNT; i++) {
        int step = i < 64 ? -1 : (i - 64) % 6;
        size_t size = step < 0 ? (size_t)8 << i % 16 : step == 0 ? 8 : PAGE;
        size_t alignment = step < 0 ? 8 : step == 0 ? PAGE : (size_t)64 << 10 << step;
        char *ptr = umfPoolAlignedMalloc(pool, size, alignment);
        pool_t owner = NULL;
        umfPoolByPtr(ptr + size - 1, &owner);
        faults += !ptr || (uintptr_t)ptr % alignment != 0 || owner != pool;
        blocks[i].ptr = ptr;
        blocks[i].size = size;
        for (int j = 0; j < i; j++) {
            faults += ptr < blocks[j].ptr + blocks[j].size && blocks[j].ptr < ptr + size;
        }
    }
    for (int i = COUNT - 1; i >= 0 && faults == 0; i--) {
        faults += umfPoolFree(pool, blocks[i].ptr) != UMF_RESULT_SUCCESS;
    }
    return faults;
}

static void alignment_above_the_size_is_honoured(ops_t ops) {
    pool_t pool = create(ops, sealed, NULL);
    CHECK(faults_with_large_alignments(pool) == 0 && USED(pool) == 0);
    OK(umfPoolDestroy(pool));
}

static void only_a_lack_of_memory_empties_the_pool(ops_t ops) {
    enum { DEVICE_LOST = 0x70000001, DEVICE_FULL = 0x70000003, SIZE_REFUSED = 0x78000009 };
    int32_t errors[] = {DEVICE_LOST, SIZE_REFUSED, DEVICE_FULL};
    pool_t pool = create(ops, sealed, NULL);
    OK(umfPoolFree(pool, umfPoolMalloc(pool, 64)));
    sealed_failure = UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC;
    for (int i = 0; i < 3; i++) {
        sealed_native_error = errors[i];
        CHECK(!umfPoolMalloc(pool, 100 * MIB) && umfPoolGetLastAllocationError(pool) == sealed_failure);
        CHECK((sealed_bytes == 0) == (errors[i] == DEVICE_FULL));
    }
    sealed_failure = UMF_RESULT_SUCCESS;
    OK(umfPoolDestroy(pool));
}

static size_t smallest_block(ops_t ops, size_t smallest_class) {
    subpool_umf_params_t params = SUBPOOL_UMF_PARAMS_INIT;
    params.smallest_class = smallest_class;
    pool_t pool = create(ops, sealed, &params);
    CHECK(umfPoolMalloc(pool, 1));
    size_t size = USED(pool);
    OK(umfPoolDestroy(pool));
    return size;
}

static void blocks_share_no_cache_line_and_on_level_zero_no_unit(ops_t ops) {
    CHECK(smallest_block(ops, 0) == 64 && smallest_block(ops, 8) == 8);
    sealed_is_called = "LEVEL_ZERO";
    CHECK(smallest_block(ops, 0) == 512 && smallest_block(ops, 8) == 512);
    sealed_type = UMF_MEMORY_TYPE_HOST;
    CHECK(smallest_block(ops, 8) == 256);
    sealed_type = UMF_MEMORY_TYPE_DEVICE, sealed_is_called = "sealed";
}

static void a_gpus_shared_memory_is_pooled_only_if_asked(ops_t ops) {
    sealed_type = UMF_MEMORY_TYPE_SHARED, sealed_is_called = "LEVEL_ZERO";
    subpool_umf_params_t params = SUBPOOL_UMF_PARAMS_INIT;
    for (; params.largest_pooled <= MIB; params.largest_pooled += MIB) {
        pool_t pool = create(ops, sealed, &params);
        OK(umfPoolFree(pool, umfPoolMalloc(pool, 64)));
        CHECK((sealed_bytes > 0) == (params.largest_pooled > 0));
        OK(umfPoolDestroy(pool));
    }
    sealed_type = UMF_MEMORY_TYPE_DEVICE, sealed_is_called = "sealed";
}

/* All strategies at once, since it takes a while. The pools are not called in the meantime. */
static void idle_memory_goes_back_by_itself(ops_t tables[3]) {
    pool_t pools[3];
    for (int i = 0; i < 3; i++) {
        pools[i] = create(tables[i], sealed, NULL);
        OK(umfPoolFree(pools[i], umfPoolMalloc(pools[i], 64)));
        OK(umfPoolFree(pools[i], umfPoolMalloc(pools[i], 3 * MIB)));
    }
    CHECK(sealed_bytes > 9 * MIB);

    /* The thread that does it must not keep a forked child from ending, nor take the program's signal. */
    int status, taken;
    if (fork() == 0) {
        exit(umfPoolDestroy(pools[0]));
    }
    CHECK(wait(&status) > 0 && status == 0);
    sigset_t wanted;
    sigemptyset(&wanted), sigaddset(&wanted, SIGTERM), sigprocmask(SIG_BLOCK, &wanted, NULL);
    CHECK(kill(getpid(), SIGTERM) == 0 && sleep(1) == 0 && sigwait(&wanted, &taken) == 0);

    for (int second = 0; second < 60 && sealed_bytes > 0; second++) {
        sleep(1);
    }
    CHECK(sealed_bytes == 0);
    for (int i = 0; i < 3; i++) {
        OK(umfPoolDestroy(pools[i]));
    }
}

static void *churn(void *pool) {
    static void *_Atomic shared[64];
    for (unsigned i = 0; i < 20000; i++) {
        void *ptr = i < 20000 - 64 ? umfPoolMalloc(pool, 8 << i % 15) : NULL;
        OK(umfPoolFree(pool, atomic_exchange(&shared[i % 64], ptr)));
    }
    return NULL;
}

static void threads_share_a_pool_and_destroying_it_takes_back_leaks(ops_t ops) {
    pool_t pool = create(ops, sealed, NULL);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        CHECK(pthread_create(&threads[i], NULL, churn, pool) == 0);
    }
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], NULL);
    }
    CHECK(USED(pool) == 0 && umfPoolMalloc(pool, 100) && umfPoolMalloc(pool, 10 * MIB));
    OK(umfPoolDestroy(pool));
}

int main(int argc, char **argv) {
    umf_os_memory_provider_params_handle_t os_params;
    OK(umfOsMemoryProviderParamsCreate(&os_params));
    OK(umfMemoryProviderCreate(umfOsMemoryProviderOps(), os_params, &os));
    OK(umfMemoryProviderCreate(&SEALED, NULL, &sealed));
    if (argc > 1 && strcmp(argv[1], "disjoint") == 0) {
        /* For comparison. The pool may be corrupt afterwards, so it is not destroyed. */
        umf_disjoint_pool_params_handle_t params;
        OK(umfDisjointPoolParamsCreate(&params));
        int faults = faults_with_large_alignments(create(umfDisjointPoolOps(), sealed, params));
        printf("the disjoint pool has %d faults with large alignments\n", faults);
        fflush(stdout);
        _Exit(0);
    }

    ops_t tables[] = {subpoolArenaPoolOps(), subpoolBucketPoolOps(), subpoolBuddyPoolOps()};
    void (*tests[])(ops_t) = {
        pointers_lead_to_their_pool_and_tag,
        trim_keeps_what_it_is_told_to,
        calloc_and_realloc_need_cpu_access,
        bad_input_gets_a_code,
        alignment_above_the_size_is_honoured,
        only_a_lack_of_memory_empties_the_pool,
        a_gpus_shared_memory_is_pooled_only_if_asked,
        blocks_share_no_cache_line_and_on_level_zero_no_unit,
        threads_share_a_pool_and_destroying_it_takes_back_leaks,
    };
    int passed = 0;
    for (size_t table = 0; table < sizeof tables / sizeof *tables; table++) {
        for (size_t test = 0; test < sizeof tests / sizeof *tests; test++, passed++) {
            tests[test](tables[table]);
            CHECK(sealed_bytes == 0);
        }
    }
    idle_memory_goes_back_by_itself(tables);
    passed++;
    OK(umfMemoryProviderDestroy(sealed));
    OK(umfMemoryProviderDestroy(os));
    OK(umfOsMemoryProviderParamsDestroy(os_params));
    printf("umf: %d passed, 0 failed\n", passed);
}
