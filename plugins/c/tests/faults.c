// Commits the fault that is named, in a block of the given size, for a sanitizer to find. "none" must get no report.

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include <subpool.h>

static subpool_status record(void *stream, void **fence) { return *fence = stream, SUBPOOL_OK; }
static subpool_status query(void *fence, bool *is_complete) { return *is_complete = *(bool *)fence, SUBPOOL_OK; }
static subpool_status finish(void *fence) { return *(bool *)fence = true, SUBPOOL_OK; }

static subpool_context *context;
static subpool_pool *pool;

static char *allocate(size_t size, subpool_stream *stream) {
    void *ptr;
    assert(subpool_pool_allocate(pool, size, 8, stream, &ptr) == SUBPOOL_OK);
    return memset(ptr, 1, size);
}

// All that a program may do with memory that has been in other blocks.
static void behave(subpool_manager *manager, size_t size) {
    for (size_t shorter = size; shorter > 0; shorter /= 3) {
        char *block = allocate(shorter, NULL);
        subpool_info info = {.struct_size = sizeof info};
        assert(subpool_lookup(context, block, &info) == SUBPOOL_OK && info.size >= shorter);
        char *freed_asleep = allocate(shorter, NULL);
        assert(subpool_pool_sleep(pool, true) == SUBPOOL_OK && subpool_free(context, freed_asleep, NULL) == SUBPOOL_OK);
        assert(subpool_pool_wake(pool) == SUBPOOL_OK && block[0] == 1);
        subpool_free(context, block, NULL);
        block = allocate(shorter, NULL);
        subpool_lookup(context, block, &info);
        subpool_free(context, memset(block, 2, info.size), NULL);
    }
    subpool_manager_trim(manager, 0);

    // A queue whose work runs on the CPU, after the free and after the next allocation.
    bool is_done = false;
    subpool_stream *stream;
    subpool_stream_ops ops = {.struct_size = sizeof ops, .record = record, .query = query, .wait = finish};
    assert(subpool_stream_create(&ops, &is_done, &stream) == SUBPOOL_OK);
    char *queued = allocate(size, NULL);
    subpool_free(context, queued, stream);
    subpool_free(context, allocate(size - 1, stream), NULL);
    memset(queued, 3, size);
    subpool_stream_synchronize(stream), subpool_stream_destroy(stream);

    // There is no room for a red zone.
    assert(subpool_manager_set_max_size(manager, 64 << 20) == SUBPOOL_OK);
    subpool_free(context, allocate(64 << 20, NULL), NULL);
}

int main(int count, char **arguments) {
    assert(count == 3);
    size_t size = strtoul(arguments[2], NULL, 10);
    subpool_provider *host;
    subpool_manager *manager;
    subpool_context_create(NULL, &context), subpool_provider_host(&host);
    subpool_manager_desc desc = {.struct_size = sizeof desc, .provider = host, .flags = SUBPOOL_MAY_SLEEP};
    subpool_manager_create(context, &desc, &manager);
    subpool_pool_get(manager, subpool_usm_key(SUBPOOL_MEMORY_HOST, 0, false), &pool);

    volatile char *block = allocate(size, NULL);
    char *neighbour = allocate(size, NULL);
    if (!strcmp(arguments[1], "overflow")) block[size] = 1;
    subpool_free(context, (char *)block, NULL);
    if (!strcmp(arguments[1], "use-after-free")) block[size / 2] = 1;
    subpool_free(context, neighbour, NULL);
    if (!strcmp(arguments[1], "none")) behave(manager, size);

    subpool_pool_destroy(pool), subpool_provider_destroy(host), subpool_context_destroy(context);
    return subpool_manager_close(manager, NULL);
}
