// Every function of the C library, as a C program uses it.

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <subpool.h>

#define MIB ((size_t)1 << 20)
#define CHECK(truth) \
    ((truth) ? (void)0 : (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #truth, subpool_last_error()), exit(1)))
#define OK(call) CHECK((call) == SUBPOOL_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(subpool_last_error(), words))
#define REFUSED(call, words) FAILS(call, SUBPOOL_INVALID_ARGUMENT, words)

static subpool_context *context;
static subpool_provider *host;
static const subpool_key KEY = {SUBPOOL_MEMORY_DEVICE, 0, 1}, OTHER = {SUBPOOL_MEMORY_DEVICE, 0, 2};

static subpool_manager *manager_of(subpool_manager_desc desc) {
    subpool_manager *manager;
    // Red zones would change the sizes that are checked here.
    desc.struct_size = sizeof desc, desc.flags |= SUBPOOL_NO_SANITIZERS;
    desc.provider = desc.provider ? desc.provider : host;
    OK(subpool_manager_create(context, &desc, &manager));
    return manager;
}

static void close_clean(subpool_manager *manager) {
    size_t live = 1;
    OK(subpool_manager_close(manager, &live));
    CHECK(live == 0);
}

static char *allocate(subpool_manager *manager, size_t size, subpool_stream *stream) {
    void *ptr;
    OK(subpool_allocate(manager, KEY, size, 8, stream, &ptr));
    return ptr;
}

static subpool_info info_of(const void *ptr) {
    subpool_info info = {.struct_size = sizeof info};
    OK(subpool_lookup(context, ptr, &info));
    return info;
}

static subpool_stats stats_of(subpool_manager *manager) {
    subpool_stats stats = {.struct_size = sizeof stats};
    OK(subpool_manager_stats(manager, &stats));
    return stats;
}

static void bad_arguments(void) {
    subpool_manager *manager = manager_of((subpool_manager_desc){0}), *none;
    subpool_context *no_context;
    subpool_provider *no_provider;
    subpool_stream *no_stream;
    subpool_route *route;
    subpool_pool *pool;
    void *ptr = &ptr;

    REFUSED(subpool_context_create(NULL, NULL), "`out` is null");
    REFUSED(subpool_manager_create(context, NULL, &none), "`desc` is null");
    subpool_manager_desc desc = {.struct_size = sizeof desc};
    REFUSED(subpool_manager_create(context, &desc, &none), "`provider` is null");
    desc.provider = host;
    REFUSED(subpool_manager_create(NULL, &desc, &none), "`context` is null");
    desc.strategy = 9;
    REFUSED(subpool_manager_create(context, &desc, &none), "strategy 9");
    desc.flags = 1 << 20;
    REFUSED(subpool_manager_create(context, &desc, &none), "flags 0x100000");

    size_t *word = malloc(sizeof *word);
    *word = sizeof *word;
    REFUSED(subpool_manager_create(context, (void *)word, &none), "struct_size");
    REFUSED(subpool_provider_create((void *)word, NULL, &no_provider), "struct_size");
    REFUSED(subpool_stream_create((void *)word, NULL, &no_stream), "struct_size");
    REFUSED(subpool_manager_stats(manager, (void *)word), "struct_size");
    REFUSED(subpool_lookup(context, word, (void *)word), "struct_size");
    free(word);

    struct { subpool_context_desc desc; size_t added; } later = {{.struct_size = sizeof later}, 1};
    FAILS(subpool_context_create(&later.desc, &no_context), SUBPOOL_UNSUPPORTED, "this version");
    later.added = 0;
    later.desc.usm_limits = "gpu:1M";
    REFUSED(subpool_context_create(&later.desc, &no_context), "gpu:1M");

    REFUSED(subpool_provider_create(&(subpool_provider_ops){.struct_size = sizeof(subpool_provider_ops)}, NULL, &no_provider), "allocate");
    REFUSED(subpool_provider_level_zero(NULL, NULL, NULL, 1, &no_provider), "`devices` is null");
    CHECK(subpool_provider_cuda(999, NULL, &no_provider) != SUBPOOL_OK);
    FAILS(subpool_stream_wrap(host, 0, NULL, &no_stream), SUBPOOL_UNSUPPORTED, "only CUDA");
    REFUSED(subpool_allocate(NULL, KEY, 8, 8, NULL, &ptr), "`manager` is null");
    REFUSED(subpool_allocate(manager, KEY, 8, 8, NULL, NULL), "`out` is null");
    REFUSED(subpool_allocate(manager, (subpool_key){7, 0, 0}, 8, 8, NULL, &ptr), "memory type 7");
    FAILS(subpool_allocate(manager, KEY, 0, 8, NULL, &ptr), SUBPOOL_INVALID_SIZE, "zero");
    FAILS(subpool_allocate(manager, KEY, 8, 3, NULL, &ptr), SUBPOOL_INVALID_ALIGNMENT, "power of two");
    CHECK(ptr == &ptr && stats_of(manager).reserved == 0);
    OK(subpool_pool_get(manager, KEY, &pool));
    REFUSED(subpool_route_begin(pool, NULL, &route), "not private");
    subpool_pool_destroy(pool);

    char *block = allocate(manager, 64, NULL);
    FAILS(subpool_free(context, block + 8, NULL), SUBPOOL_INVALID_POINTER, "inside the block");
    OK(subpool_free(context, block, NULL));
    FAILS(subpool_free(context, block, NULL), SUBPOOL_INVALID_POINTER, "freed already");
    OK(subpool_free(context, NULL, NULL));
    subpool_manager_destroy(NULL);
    close_clean(manager);
}

static subpool_status by_access(void *user, subpool_key key, subpool_pool_desc *pool) {
    if (key.access > SUBPOOL_DIRECT) return subpool_fail(SUBPOOL_UNSUPPORTED, 77, "no such class");
    ++*(int *)user;
    pool->strategy = key.access;
    pool->smallest_class = 256;
    return SUBPOOL_OK;
}

static void release_counter(void *user) { *(int *)user = -1; }

static void mapping_tags_and_limits(void) {
    int calls = 0, tag;
    size_t max_size, threshold;
    void *ptr;
    subpool_manager *manager = manager_of((subpool_manager_desc){
        .mapping = by_access, .release = release_counter, .user = &calls, .tag = &calls, .flags = SUBPOOL_REQUESTED_SIZES});
    for (uint32_t round = 0; round < 8; round++) {
        subpool_key key = {SUBPOOL_MEMORY_HOST, round % 4, 0};
        OK(subpool_allocate(manager, key, 10, 1, NULL, &ptr));
        subpool_info info = info_of((char *)ptr + 9);
        CHECK(info.base == ptr && info.requested_size == 10 && info.key.access == key.access && info.tag == &calls);
        CHECK(info.size == (key.access == SUBPOOL_DIRECT ? 4096 : 256) && (char *)info.region + info.offset == ptr);
        OK(subpool_free(context, ptr, NULL));
    }
    CHECK(calls == 4);
    FAILS(subpool_allocate(manager, (subpool_key){0, 9, 0}, 8, 8, NULL, &ptr), SUBPOOL_UNSUPPORTED, "no such class");
    CHECK(subpool_last_driver_code() == 77);
    OK(subpool_manager_remove(manager, (subpool_key){0, SUBPOOL_BUDDY, 0}));

    OK(subpool_manager_set_max_size(manager, 16 * MIB));
    OK(subpool_manager_set_release_threshold(manager, MIB));
    OK(subpool_manager_limits(manager, &max_size, &threshold));
    CHECK(max_size == 16 * MIB && threshold == MIB);
    FAILS(subpool_allocate(manager, KEY, 17 * MIB, 8, NULL, &ptr), SUBPOOL_LIMIT_EXCEEDED, "maximum size");
    OK(subpool_context_maintain(context));
    OK(subpool_manager_trim(manager, 0));
    OK(subpool_manager_reset_peaks(manager));
    CHECK(stats_of(manager).peak_reserved == 0);

    char *outlives = allocate(manager, 100, NULL);
    OK(subpool_manager_set_tag(manager, &tag));
    CHECK(info_of(outlives).tag == &tag);
    subpool_manager_destroy(manager);
    OK(subpool_free(context, outlives, NULL));
    CHECK(calls == -1);
}

static void usm_settings_and_log(void) {
    char path[] = "/tmp/subpool-log-XXXXXX", text[512] = "";
    subpool_context *usual = context;
    int file = mkstemp(path);
    OK(subpool_context_create(&(subpool_context_desc){sizeof(subpool_context_desc), 0, "device:1M", 0}, &context));
    subpool_manager *manager = manager_of((subpool_manager_desc){.strategy = SUBPOOL_BUCKET, .log_path = path});
    char *small = allocate(manager, 1, NULL), *large = allocate(manager, 2 * MIB, NULL);
    CHECK(info_of(small).size == 512 && subpool_usm_key(SUBPOOL_MEMORY_HOST, 5, true).device == 0);
    OK(subpool_free(context, large, NULL));
    CHECK(stats_of(manager).reserved < MIB);
    OK(subpool_free(context, small, NULL));
    close_clean(manager);
    CHECK(read(file, text, sizeof text - 1) > 0 && strstr(text, ",2097152,"));
    close(file), unlink(path);
    subpool_context_destroy(context);
    context = usual;
}

// A device with regions from malloc or, if it has a page size, pages from mmap.
typedef struct { uint32_t flags; size_t page_size, held, capacity, unit; int released; } device;

static subpool_status describe(void *user, subpool_key key, subpool_capabilities *out) {
    device *own = user;
    (void)key;
    out->flags = own->flags, out->page_size = own->page_size, out->max_align = 16, out->smallest_class = own->unit;
    return SUBPOOL_OK;
}

static subpool_status get(void *user, subpool_key key, size_t size, size_t align, void **region) {
    device *own = user;
    CHECK(key.device != 0 && align <= 16);
    if (own->held + size > own->capacity) return SUBPOOL_OUT_OF_MEMORY;
    own->held += size;
    *region = memset(malloc(size), 0xa5, size);
    return SUBPOOL_OK;
}

static subpool_status put(void *user, subpool_key key, void *region, size_t size) {
    (void)key;
    ((device *)user)->held -= size;
    free(region);
    return SUBPOOL_OK;
}

static subpool_status zero(void *user, subpool_key key, void *start, size_t size) {
    (void)user, (void)key, memset(start, 0, size);
    return SUBPOOL_OK;
}

static subpool_status copy(void *user, subpool_key key, void *to, const void *from, size_t size) {
    (void)user, (void)key, memcpy(to, from, size);
    return SUBPOOL_OK;
}

static subpool_status reserve(void *user, subpool_key key, size_t size, size_t align, void **range) {
    (void)user, (void)key, (void)align;
    *range = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *range == MAP_FAILED ? SUBPOOL_OUT_OF_MEMORY : SUBPOOL_OK;
}

static subpool_status unreserve(void *user, subpool_key key, void *range, size_t size) {
    (void)user, (void)key;
    return munmap(range, size) ? SUBPOOL_PROVIDER_FAILED : SUBPOOL_OK;
}

static subpool_status map(void *user, subpool_key key, void *start, size_t size) {
    (void)key, ((device *)user)->held += size;
    return mprotect(start, size, PROT_READ | PROT_WRITE) ? SUBPOOL_PROVIDER_FAILED : SUBPOOL_OK;
}

static subpool_status unmap(void *user, subpool_key key, void *start, size_t size) {
    (void)key, ((device *)user)->held -= size;
    return madvise(start, size, MADV_DONTNEED) || mprotect(start, size, PROT_NONE) ? SUBPOOL_PROVIDER_FAILED : SUBPOOL_OK;
}

static void release_device(void *user) { ((device *)user)->released++; }

static subpool_status free_memory(void *user, subpool_key key, size_t *bytes) {
    (void)key, *bytes = ((device *)user)->capacity - ((device *)user)->held;
    return SUBPOOL_OK;
}

static subpool_manager *manager_on(device *own, subpool_manager_desc desc) {
    subpool_provider_ops ops = {sizeof ops, describe, get, put, zero, copy, reserve, unreserve, map, unmap, release_device, free_memory};
    subpool_provider *provider;
    OK(subpool_provider_create(&ops, own, &provider));
    desc.provider = provider;
    subpool_manager *manager = manager_of(desc);
    subpool_provider_destroy(provider);
    return manager;
}

static bool spill(void *user, subpool_key key, const subpool_shortage *shortage) {
    void **victim = user, *ptr = *victim;
    CHECK(key.device == KEY.device && shortage->size == 3 * MIB && shortage->max_size == 0);
    *victim = NULL;
    return ptr && subpool_free(context, ptr, NULL) == SUBPOOL_OK;
}

static void own_provider_says_what_blocks_may_share(void) {
    for (uint32_t flags = 0; flags <= SUBPOOL_CONCURRENT_ACCESS; flags += SUBPOOL_CONCURRENT_ACCESS) {
        device own = {.flags = flags, .capacity = 64 * MIB, .unit = 512};
        subpool_manager *manager = manager_on(&own, (subpool_manager_desc){0});
        void *ptr = allocate(manager, 8, NULL), *shared[2];
        CHECK(info_of(ptr).size == 512);
        subpool_key key = {SUBPOOL_MEMORY_SHARED, 0, KEY.device};
        for (int i = 0; i < 2; i++) OK(subpool_allocate(manager, key, 8, 8, NULL, &shared[i]));
        CHECK((info_of(shared[0]).region == info_of(shared[1]).region) == (flags != 0));
        OK(subpool_free(context, ptr, NULL));
        for (int i = 0; i < 2; i++) OK(subpool_free(context, shared[i], NULL));
        close_clean(manager);
    }
}

static void own_provider_and_shortage(void) {
    device own = {.capacity = 4 * MIB};
    void *victim, *ptr;
    subpool_manager *manager = manager_on(&own, (subpool_manager_desc){.flags = SUBPOOL_ZEROED, .on_shortage = spill, .user = &victim});
    victim = allocate(manager, 3 * MIB, NULL);
    CHECK(((char *)victim)[3 * MIB - 1] == 0);
    char *second = allocate(manager, 3 * MIB, NULL);
    CHECK(victim == NULL);
    FAILS(subpool_allocate(manager, KEY, 3 * MIB, 8, NULL, &ptr), SUBPOOL_OUT_OF_MEMORY, "bytes are live");
    OK(subpool_free(context, second, NULL));
    close_clean(manager);
    CHECK(own.held == 0 && own.released == 1);
}

static subpool_status fail_with(void *code, subpool_key key, size_t size, size_t align, void **region) {
    (void)key, (void)size, (void)align, (void)region;
    return *(subpool_status *)code;
}

static void a_callbacks_own_code_is_not_ours(void) {
    subpool_status code;
    subpool_provider *provider;
    void *ptr;
    OK(subpool_provider_create(&(subpool_provider_ops){sizeof(subpool_provider_ops), .allocate = fail_with, .free = put}, &code, &provider));
    subpool_manager *manager = manager_of((subpool_manager_desc){.provider = provider});
    for (code = -1; code < 14; code++) {
        if (code == SUBPOOL_OK || (code >= SUBPOOL_OUT_OF_MEMORY && code <= SUBPOOL_PROVIDER_FAILED)) continue;
        CHECK(subpool_allocate(manager, KEY, 8, 8, NULL, &ptr) == SUBPOOL_PROVIDER_FAILED && subpool_last_driver_code() == code);
    }
    close_clean(manager), subpool_provider_destroy(provider);
}

static void headroom_and_release_when_idle(void) {
    device own = {.capacity = 8 * MIB};
    subpool_manager *manager = manager_on(&own, (subpool_manager_desc){.headroom = 5 * MIB, .strategy = SUBPOOL_BUCKET});
    void *ptr = allocate(manager, 2 * MIB, NULL), *refused;
    FAILS(subpool_allocate(manager, KEY, 2 * MIB, 8, NULL, &refused), SUBPOOL_OUT_OF_MEMORY, "headroom");
    OK(subpool_free(context, ptr, NULL));
    CHECK(stats_of(manager).reserved >= 2 * MIB);
    OK(subpool_context_release_when_idle(context, 1));
    for (int tries = 0; tries < 6000 && stats_of(manager).reserved; tries++) usleep(10000);
    OK(subpool_context_release_when_idle(context, 0));
    CHECK(own.held == 0);
    close_clean(manager);
}

static subpool_status on_no_node(void *user, subpool_key key, subpool_pool_desc *pool) {
    (void)user, pool->flags = key.access, pool->node = 999;
    return SUBPOOL_OK;
}

static void nodes(void) {
    subpool_manager *manager = manager_of((subpool_manager_desc){.mapping = on_no_node});
    int32_t nearest;
    void *ptr;
    OK(subpool_provider_nearest_node(host, 0, &nearest));
    CHECK(nearest == -1);
    FAILS(subpool_allocate(manager, (subpool_key){0, SUBPOOL_POOL_REQUIRE_NODE, 0}, 8, 8, NULL, &ptr), SUBPOOL_UNSUPPORTED, "node 999");
    OK(subpool_allocate(manager, (subpool_key){0, SUBPOOL_POOL_PREFER_NODE, 0}, 8, 8, NULL, &ptr));
    OK(subpool_free(context, ptr, NULL));
    close_clean(manager);
}

// Each is on the heap and just as long as it was in 0.1, so that the sanitizer sees any access beyond it.
static void structs_of_an_earlier_header(void) {
    subpool_provider_ops *ops = calloc(1, 88);
    subpool_manager_desc *desc = calloc(1, 120);
    subpool_stats *stats = calloc(1, 96);
    device own = {.capacity = MIB};
    subpool_provider *provider;
    subpool_manager *manager;
    memcpy(ops, &(subpool_provider_ops){.struct_size = 88, .describe = describe, .allocate = get, .free = put}, 88);
    OK(subpool_provider_create(ops, &own, &provider));
    memcpy(desc, &(subpool_manager_desc){.struct_size = 120, .provider = provider}, 120);
    OK(subpool_manager_create(context, desc, &manager));
    OK(subpool_free(context, allocate(manager, 8, NULL), NULL));
    memcpy(stats, &(size_t){96}, sizeof(size_t));
    OK(subpool_manager_stats(manager, stats));
    subpool_stats whole = {0};
    memcpy(&whole, stats, 96);
    CHECK(whole.struct_size == 96 && whole.reserved == own.held);
    close_clean(manager), subpool_provider_destroy(provider), free(ops), free(desc), free(stats);
}

static void memory_without_pointers(void) {
    device own = {.flags = SUBPOOL_POINTERLESS, .capacity = 64 * MIB};
    subpool_manager *manager = manager_on(&own, (subpool_manager_desc){.smallest_region = 8 * MIB});
    char *first = allocate(manager, MIB, NULL), *second = allocate(manager, MIB, NULL);
    subpool_info a = info_of(first), b = info_of(second);
    CHECK(a.region == b.region && a.region_size == 8 * MIB && b.offset - a.offset == MIB);
    CHECK(((unsigned char *)b.region)[b.offset] == 0xa5);
    OK(subpool_free(context, first, NULL) | subpool_free(context, second, NULL));
    close_clean(manager);
    CHECK(own.held == 0);
}

static void sleep_and_wake(void) {
    device own = {.page_size = 4096};
    subpool_manager *manager = manager_on(&own, (subpool_manager_desc){.flags = SUBPOOL_MAY_SLEEP});
    subpool_stats stats = {.struct_size = sizeof stats};
    subpool_pool *pool;
    void *ptr, *refused;
    OK(subpool_pool_get(manager, KEY, &pool));
    OK(subpool_pool_allocate(pool, MIB, 8, NULL, &ptr));
    memset(ptr, 7, MIB);
    OK(subpool_pool_sleep(pool, true));
    OK(subpool_pool_stats(pool, &stats));
    CHECK(own.held == 0 && stats.asleep == MIB);
    FAILS(subpool_pool_allocate(pool, 8, 8, NULL, &refused), SUBPOOL_ASLEEP, "asleep");
    OK(subpool_pool_wake(pool));
    CHECK(((char *)ptr)[MIB - 1] == 7);
    OK(subpool_free(context, ptr, NULL));
    subpool_pool_destroy(pool);
    close_clean(manager);
}

// A queue that runs when it is waited for. A fence is a count of its work.
typedef struct { int queued, done, waits; } queue;
typedef struct { queue *of; int count; } fence;

static subpool_status record(void *stream, void **out) {
    fence *made = malloc(sizeof *made);
    *made = (fence){stream, ++((queue *)stream)->queued};
    *out = made;
    return SUBPOOL_OK;
}

static subpool_status wait_for(void *stream, void *other) {
    (void)other, ((queue *)stream)->waits++;
    return SUBPOOL_OK;
}

static subpool_status query(void *asked, bool *is_complete) {
    *is_complete = ((fence *)asked)->of->done >= ((fence *)asked)->count;
    return SUBPOOL_OK;
}

static subpool_status run_to(void *asked) {
    ((fence *)asked)->of->done = ((fence *)asked)->of->queued;
    return SUBPOOL_OK;
}

static const subpool_stream_ops QUEUE = {sizeof QUEUE, 0, record, wait_for, NULL, query, run_to, free};

static void streams_and_fences(void) {
    queue queues[2] = {{0}};
    subpool_stream *streams[2];
    subpool_manager *manager = manager_of((subpool_manager_desc){.max_size = 8 * MIB, .pending_timeout_ms = 1});
    OK(subpool_stream_create(&QUEUE, &queues[0], &streams[0]) | subpool_stream_create(&QUEUE, &queues[1], &streams[1]));
    void *ptr = allocate(manager, 8 * MIB, streams[0]), *refused, *event;
    OK(subpool_free(context, ptr, streams[0]));
    CHECK(stats_of(manager).pending == 8 * MIB && allocate(manager, 8 * MIB, streams[0]) == ptr && queues[0].queued == 0);
    OK(subpool_free(context, ptr, streams[0]));
    CHECK(allocate(manager, 8 * MIB, streams[1]) == ptr && queues[1].waits == 1);

    OK(subpool_free_after_streams(context, ptr, (const subpool_stream *const *)streams, 2));
    OK(subpool_stream_synchronize(streams[0]));
    CHECK(subpool_allocate(manager, KEY, 8 * MIB, 8, NULL, &refused) == SUBPOOL_LIMIT_EXCEEDED);
    OK(subpool_stream_synchronize(streams[1]));
    ptr = allocate(manager, 8 * MIB, NULL);

    record(&queues[0], &event);
    OK(subpool_free_after_fences(context, ptr, &QUEUE, &event, 1));
    CHECK(subpool_allocate(manager, KEY, 8 * MIB, 8, NULL, &refused) == SUBPOOL_LIMIT_EXCEEDED);
    close_clean(manager);
    OK(subpool_stream_destroy(streams[0]) | subpool_stream_destroy(streams[1]));
}

static void note_change(void *user, void *ptr, bool is_live) { ((void **)user)[is_live] = ptr; }

static void private_pools(void) {
    queue own = {0};
    subpool_manager *manager = manager_of((subpool_manager_desc){0});
    subpool_checkpoint *checkpoint;
    subpool_stream *stream;
    subpool_route *route;
    subpool_pool *pool;
    void *changed[2];
    OK(subpool_stream_create(&QUEUE, &own, &stream));
    OK(subpool_pool_create_private(manager, KEY, &pool));
    OK(subpool_route_capture(pool, stream, &route));
    char *first = allocate(manager, MIB, stream);
    CHECK(subpool_stream_synchronize(stream) == SUBPOOL_UNSUPPORTED);
    subpool_route_end(route);

    OK(subpool_checkpoint_create(pool, &checkpoint));
    OK(subpool_route_begin(pool, NULL, &route));
    char *second = allocate(manager, MIB / 2, NULL);
    subpool_route_end(route);
    OK(subpool_free(context, first, NULL));
    OK(subpool_manager_trim(manager, 0));
    first[0] = 1;
    OK(subpool_checkpoint_restore(pool, checkpoint, note_change, changed));
    CHECK(changed[0] == second && changed[1] == first);
    OK(subpool_free(context, first, NULL));
    subpool_checkpoint_destroy(checkpoint);
    subpool_pool_destroy(pool);
    OK(subpool_stream_synchronize(stream));
    CHECK(stats_of(manager).reserved == 0);
    OK(subpool_stream_destroy(stream));
    close_clean(manager);
}

static subpool_status with_shared_pages(void *user, subpool_key key, subpool_pool_desc *pool) {
    (void)user, (void)key, pool->flags = SUBPOOL_POOL_SHARED_PAGES;
    return SUBPOOL_OK;
}

static void sharing(void) {
    subpool_manager *manager = manager_of((subpool_manager_desc){.mapping = with_shared_pages});
    subpool_export *exported;
    subpool_import *imported;
    subpool_pool *pool;
    const void *bytes;
    size_t size;
    void *ptr;
    char *block = strcpy(allocate(manager, MIB, NULL), "shared");
    OK(subpool_export_begin(context, block, &exported));
    OK(subpool_export_handle(exported, &bytes, &size));
    OK(subpool_pool_get(manager, OTHER, &pool));
    FAILS(subpool_import_open(pool, bytes, size - 1, &ptr, &imported), SUBPOOL_INVALID_HANDLE, "23 bytes");
    OK(subpool_import_open(pool, bytes, size, &ptr, &imported));
    // The exporter's threads are running, and must leave the program its signals.
    sigset_t wanted;
    int taken;
    sigemptyset(&wanted), sigaddset(&wanted, SIGTERM), sigprocmask(SIG_BLOCK, &wanted, NULL);
    CHECK(kill(getpid(), SIGTERM) == 0 && usleep(100000) == 0 && sigwait(&wanted, &taken) == 0);
    subpool_export_end(exported);
    OK(subpool_free(context, block, NULL));
    CHECK(ptr != block && !strcmp(ptr, "shared") && info_of(ptr).is_imported && stats_of(manager).pending == MIB);
    OK(subpool_import_close(imported));
    subpool_pool_destroy(pool);
    close_clean(manager);
}

static void a_log_has_one_writer_and_is_whole_at_exit(void) {
    char path[] = "/tmp/subpool-log-XXXXXX", text[1024] = "";
    int file = mkstemp(path), status;
    if (fork() == 0) {
        static subpool_manager *first, *second;
        subpool_manager_desc desc = {.struct_size = sizeof desc, .provider = host, .log_path = path};
        OK(subpool_manager_create(context, &desc, &first));
        allocate(first, 12345, NULL);
        FAILS(subpool_manager_create(context, &desc, &second), SUBPOOL_IO_FAILED, "another manager is writing it");
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(read(file, text, sizeof text - 1) > 0 && strstr(text, "Thread,") == text && strstr(text, ",12345,"));
    close(file), unlink(path);
}

static void *first_calls(void *unused) {
    subpool_context *own;
    subpool_manager *manager;
    subpool_pool *private_pool;
    void *ptr;
    OK(subpool_context_create(NULL, &own));
    OK(subpool_manager_create(own, &(subpool_manager_desc){.struct_size = sizeof(subpool_manager_desc), .provider = host}, &manager));
    OK(subpool_pool_create_private(manager, KEY, &private_pool));
    for (size_t size = 64; size <= 64 * MIB; size *= 1024) {
        OK(subpool_allocate(manager, KEY, size, 8, NULL, &ptr));
        OK(subpool_free(own, ptr, NULL));
    }
    OK(subpool_manager_set_soft_max_size(manager, MIB));
    FAILS(subpool_allocate(manager, KEY, 2 * MIB, 8, NULL, &ptr), SUBPOOL_LIMIT_EXCEEDED, "maximum size");
    subpool_pool_destroy(private_pool);
    close_clean(manager);
    subpool_context_destroy(own);
    return unused;
}

static void a_stack_of_64_kib_is_enough(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    size_t least = sysconf(_SC_THREAD_STACK_MIN), size = least > 65536 ? least : 65536;
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, size));
    CHECK(!pthread_create(&thread, &attributes, first_calls, NULL) && !pthread_join(thread, NULL));
}

static void growable_blocks(void) {
    subpool_manager *manager = manager_of((subpool_manager_desc){.max_size = 8 * MIB});
    subpool_pool *pool;
    subpool_growable *block;
    void *ptr;
    size_t committed;
    OK(subpool_pool_get(manager, KEY, &pool));
    OK(subpool_growable_create(pool, 1024 * MIB, &block));
    OK(subpool_growable_commit(block, 1000 * MIB, 4 * MIB, NULL));
    CHECK(subpool_growable_commit(block, 0, 6 * MIB, NULL) == SUBPOOL_LIMIT_EXCEEDED);
    CHECK(subpool_growable_commit(block, 1, SIZE_MAX, NULL) == SUBPOOL_INVALID_SIZE);
    OK(subpool_growable_get(block, &ptr, &committed));
    CHECK(committed == 4 * MIB);
    memset((char *)ptr + 1000 * MIB, 1, committed);
    OK(subpool_growable_decommit(block, 0, 1024 * MIB, NULL));
    OK(subpool_growable_commit(block, 0, 6 * MIB, NULL));
    subpool_growable_destroy(block);
    subpool_pool_destroy(pool);
    close_clean(manager);
}

// An abandoned manager leaks its providers on purpose, so this is the end.
static void abandon_and_exit(void) {
    static device own = {.capacity = MIB};
    subpool_manager *manager = manager_on(&own, (subpool_manager_desc){.strategy = SUBPOOL_DIRECT});
    char *block = allocate(manager, 4096, NULL);
    subpool_manager_abandon(manager);
    OK(subpool_free(context, block, NULL));
    CHECK(own.held > 0 && own.released == 0);
    _exit(0);
}

int main(int count, char **arguments) {
    OK(subpool_context_create(NULL, &context));
    OK(subpool_provider_host(&host));
    if (count > 1 && !strcmp(arguments[1], "abandon")) abandon_and_exit();
    if (count > 1 && !strcmp(arguments[1], "stack")) return a_stack_of_64_kib_is_enough(), 0;
    bad_arguments();
    mapping_tags_and_limits();
    usm_settings_and_log();
    a_log_has_one_writer_and_is_whole_at_exit();
    own_provider_says_what_blocks_may_share();
    own_provider_and_shortage();
    headroom_and_release_when_idle();
    a_callbacks_own_code_is_not_ours();
    nodes();
    structs_of_an_earlier_header();
    memory_without_pointers();
    sleep_and_wake();
    streams_and_fences();
    private_pools();
    growable_blocks();
    sharing();
    subpool_provider_destroy(host);
    subpool_context_destroy(context);
    puts("The C client passed.");
}
