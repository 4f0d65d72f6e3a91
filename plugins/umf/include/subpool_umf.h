/* subpool as a UMF pool. Pass one of these tables to umfPoolCreate in place of
 * umfDisjointPoolOps(), with NULL or a subpool_umf_params_t for its parameters. */

#ifndef SUBPOOL_UMF_H
#define SUBPOOL_UMF_H

#include <stddef.h>
#include <umf/memory_pool_ops.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A field that is zero takes its default. Later versions only add fields at the end. */
typedef struct subpool_umf_params_t {
    /* sizeof(subpool_umf_params_t). */
    size_t struct_size;
    /* Not zero if the CPU may read and write the memory. calloc and realloc need that. */
    size_t cpu_accessible;
    /* No two blocks share a unit of this many bytes: a power of two from 8 to 4096. By default the
     * provider's cache line. On Level Zero it is never below 512, or 256 for host memory. */
    size_t smallest_class;
    /* The most bytes held from the provider. No limit by default. */
    size_t max_size;
    /* The most idle bytes kept; 1 keeps none. The strategy decides by default. */
    size_t cache_limit;
    /* A larger request goes straight to the provider. The strategy decides by default, and a GPU's
     * shared memory is not pooled. If you pool that, the CPU must keep off all the pool's blocks while
     * a kernel uses any, unless the device has concurrent access. */
    size_t largest_pooled;
} subpool_umf_params_t;

#define SUBPOOL_UMF_PARAMS_INIT {sizeof(subpool_umf_params_t), 0, 0, 0, 0, 0}

const umf_memory_pool_ops_t *subpoolArenaPoolOps(void);
const umf_memory_pool_ops_t *subpoolBucketPoolOps(void);
const umf_memory_pool_ops_t *subpoolBuddyPoolOps(void);

#ifdef __cplusplus
}
#endif

#endif
