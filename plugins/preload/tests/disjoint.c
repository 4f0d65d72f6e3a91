// A program of UMF's disjoint pool that knows nothing of subpool, for UMF 0.11 and 1. It prints what
// it sees of its pools, which the preload must not change.

#include <stdio.h>
#include <stdlib.h>

#include <umf/pools/pool_disjoint.h>
#include <umf/providers/provider_os_memory.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #call), exit(1)))

#if __has_include(<umf/experimental/ctl.h>)
#include <umf/experimental/ctl.h>

#define SHOW(path, ...)                                                        \
    do {                                                                       \
        size_t value = 0;                                                      \
        int result = umfCtlGet(path, &value, sizeof value, __VA_ARGS__);       \
        printf("%s: %zu, result %d\n", path, value, result);                   \
    } while (0)

static void show(umf_memory_pool_handle_t pool) {
    const char *name;
    int trace;
    size_t capacity = 9;
    OK(umfPoolGetName(pool, &name));
    OK(umfCtlGet("umf.pool.by_handle.{}.params.pool_trace", &trace, sizeof trace, pool));
    printf("%s, traced at %d\n", name, trace);
    SHOW("umf.pool.by_name.{}.params.slab_min_size", name);
    SHOW("umf.pool.by_name.{}.params.max_poolable_size", name);
    SHOW("umf.pool.by_name.{}.params.capacity", name);
    SHOW("umf.pool.by_name.{}.params.min_bucket_size", name);
    SHOW("umf.pool.by_name.{}.stats.used_memory", name);
    SHOW("umf.pool.by_name.{}.stats.alloc_num", name);
    SHOW("umf.pool.by_name.{}.stats.free_num", name);
    SHOW("umf.pool.by_name.{}.buckets.count", name);
    SHOW("umf.pool.by_name.{}.buckets.3.size", name);
    SHOW("umf.pool.by_name.{}.buckets.{}.size", name, (size_t)4);
    SHOW("umf.pool.by_name.{}.buckets.{}.stats.alloc_num", name, (size_t)0);
    SHOW("umf.pool.by_name.{}.buckets.{}.size", name, (size_t)999);
    SHOW("umf.pool.by_name.{}.nothing", name);
    printf("a late write: %d\n", umfCtlSet("umf.pool.by_name.{}.params.capacity", &capacity, sizeof capacity, name));
}
#else
static void show(umf_memory_pool_handle_t pool) { printf("%zu\n", umfPoolMallocUsableSize(pool, NULL)); }
#endif

int main(void) {
    umf_os_memory_provider_params_handle_t os;
    umf_memory_provider_handle_t provider;
    OK(umfOsMemoryProviderParamsCreate(&os));
    OK(umfMemoryProviderCreate(umfOsMemoryProviderOps(), os, &provider));
    for (int is_named = 0; is_named < 2; is_named++) {
        umf_disjoint_pool_params_handle_t params;
        umf_memory_pool_handle_t pool;
        OK(umfDisjointPoolParamsCreate(&params));
        OK(umfDisjointPoolParamsSetMaxPoolableSize(params, 4 << 20));
        if (is_named) {
            OK(umfDisjointPoolParamsSetName(params, "mine"));
            OK(umfDisjointPoolParamsSetMinBucketSize(params, 256));
            OK(umfDisjointPoolParamsSetTrace(params, 2));
        }
        OK(umfPoolCreate(umfDisjointPoolOps(), provider, params, 0, &pool));
        void *blocks[] = {umfPoolMalloc(pool, 1), umfPoolMalloc(pool, 1), umfPoolMalloc(pool, 1024)};
        OK(umfPoolFree(pool, blocks[0]));
        show(pool);
        OK(umfPoolFree(pool, blocks[1]) || umfPoolFree(pool, blocks[2]));
        umfPoolDestroy(pool);
    }
}
