// subpool: memory pools for GPU runtime adapters. Generated from the crate subpool-c.
//
// - Any thread may make any call. A call that ends a handle must be the last on it, and takes null.
//   Handles may end in any order.
// - A pointer may be null only where that is said. A call that fails leaves its outputs alone.
// - Zero a struct, then set its struct_size to its sizeof. A field that is zero takes its default.
// - A callback may be called on any thread, with no lock held, and must not throw.

#ifndef SUBPOOL_H
#define SUBPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The CPU may read and write the memory at any time.
#define SUBPOOL_CPU_ACCESS 1

// New memory always reads as zero.
#define SUBPOOL_FRESH_IS_ZERO 2

// A region is a handle, such as a `VkDeviceMemory`, and no address. A block's pointer then only names
// it: `subpool_lookup` gives the handle and the offset. Such memory has no pages, and is never zeroed.
#define SUBPOOL_POINTERLESS 4

// The CPU may use one part of a region of shared memory while a kernel uses another. Without this,
// shared memory is not pooled by default.
#define SUBPOOL_CONCURRENT_ACCESS 8

// Use Unified Runtime's settings, as its environment variables have them.
#define SUBPOOL_USM_FROM_ENVIRONMENT 1

#define SUBPOOL_MEMORY_HOST 0

#define SUBPOOL_MEMORY_DEVICE 1

#define SUBPOOL_MEMORY_SHARED 2

// The bit of `access` that the USM settings read as "devices only read it".
#define SUBPOOL_READ_ONLY 1

// Newly reserved memory is zeroed. Reused memory is not.
#define SUBPOOL_ZEROED 1

// A stream may be made to wait for another, on the device, just so that the pool need not grow.
#define SUBPOOL_DEVICE_WAITS 2

// Sub-pools with virtual memory can sleep.
#define SUBPOOL_MAY_SLEEP 4

// Lookup gives the size that was asked for.
#define SUBPOOL_REQUESTED_SIZES 8

// Each block has a backtrace, and can have a name, for `subpool_manager_close_with`. That is slow.
#define SUBPOOL_ORIGINS 16

// AddressSanitizer, Valgrind and compute-sanitizer are not told of blocks. If they are, a block has a red zone,
// and its usable size is what was asked for.
#define SUBPOOL_NO_SANITIZERS 32

// Best fit, with pages that move where there is virtual memory.
#define SUBPOOL_ARENA 0

// Unified Runtime's size classes and retention.
#define SUBPOOL_BUCKET 1

#define SUBPOOL_BUDDY 2

// No pooling.
#define SUBPOOL_DIRECT 3

// The arena takes separate regions, even where there is virtual memory. CUDA's pinned memory is then
// registered.
#define SUBPOOL_POOL_REGIONS 1

// The arena never moves a page.
#define SUBPOOL_POOL_FIXED_PAGES 2

// The host provider's memory can be exported, and its pages can move.
#define SUBPOOL_POOL_SHARED_PAGES 4

// The Level Zero provider offers virtual memory. The caller promises that no work on the sub-pool's
// blocks is in flight during any call that allocates, frees or releases memory in its context.
#define SUBPOOL_POOL_LEVEL_ZERO_PAGES 8

// The host's memory, or CUDA's pinned memory, is on the NUMA node `node` where that can be arranged.
// By default CUDA's is on the one nearest to its device.
#define SUBPOOL_POOL_PREFER_NODE 16

// The same, and where that cannot be arranged, allocation fails.
#define SUBPOOL_POOL_REQUIRE_NODE 32

// The live blocks leave too little of the maximum size.
#define SUBPOOL_CAUSE_LIMIT 1

// The device has too little, beyond any headroom.
#define SUBPOOL_CAUSE_DEVICE 2

// It would take bytes that are pending.
#define SUBPOOL_CAUSE_PENDING 3

// Enough bytes are idle, but not in one piece that the request may have.
#define SUBPOOL_CAUSE_FRAGMENTATION 4

// `record` may only be called within calls that name the stream, so each free records a fence.
#define SUBPOOL_STREAM_THREAD_BOUND 1

// Which blocks of a private pool were live at one time.
typedef struct subpool_checkpoint subpool_checkpoint;

// Managers whose blocks are found and freed together, and that give up idle memory for each other.
typedef struct subpool_context subpool_context;

// A block that other processes of the same user can open. They can reach its neighbours too.
typedef struct subpool_export subpool_export;

// A range of addresses that never moves, and has memory only where it is committed. The shortage
// callback of a commit must make no call on the same block.
typedef struct subpool_growable subpool_growable;

// Another process's block.
typedef struct subpool_import subpool_import;

// A sub-pool for each key, under common limits.
typedef struct subpool_manager subpool_manager;

// A handle to a key's sub-pool, or to a private pool.
typedef struct subpool_pool subpool_pool;

// Gives memory for any key that it has the type and the device of.
typedef struct subpool_provider subpool_provider;

// Sends a stream or a thread to a private pool.
typedef struct subpool_route subpool_route;

// A queue whose work runs in order. Register each queue once.
typedef struct subpool_stream subpool_stream;

// `SUBPOOL_OK`, or what went wrong. Later versions may add values. From a provider's or a stream's callback,
// any but `SUBPOOL_OUT_OF_MEMORY` and `SUBPOOL_UNSUPPORTED` is `SUBPOOL_PROVIDER_FAILED`, with that value as the
// driver's code. Pass a code that may equal one of those two through `subpool_fail`.
typedef int32_t subpool_status;

// Picks a sub-pool. Keys that differ in any field get different ones.
typedef struct subpool_key {
  // One of `SUBPOOL_MEMORY_*`.
  uint32_t memory_type;
  // A class of the caller's choice. It only selects, and protects nothing.
  uint32_t access;
  // A number of the caller's choice, or zero for none. For Level Zero, the `ze_device_handle_t`.
  uint64_t device;
} subpool_key;

// A block that was live when its manager closed. Its strings last until the callback returns.
typedef struct subpool_leak {
  size_t struct_size;
  struct subpool_key key;
  const void *address;
  size_t size;
  // Null unless the manager has `SUBPOOL_ORIGINS`, and the block has been given a name.
  const char *name;
  // The calls that allocated it, on several lines. Null unless the manager has `SUBPOOL_ORIGINS`.
  const char *backtrace;
} subpool_leak;

typedef struct subpool_context_desc {
  size_t struct_size;
  // `SUBPOOL_USM_FROM_ENVIRONMENT`.
  uint32_t flags;
  // Or use them as this string has them, in the form of `UR_L0_USM_ALLOCATOR`; "" for their defaults.
  const char *usm_limits;
  // The most idle bytes that the managers keep together; 1 keeps none. By default the USM settings'.
  size_t cache_limit;
} subpool_context_desc;

// The callbacks of a kind of stream, and of its fences.
typedef struct subpool_stream_ops {
  size_t struct_size;
  // `SUBPOOL_STREAM_THREAD_BOUND`.
  uint32_t flags;
  // Gives a fence that completes after all the work and the waits so far. It does not wait, and the
  // fence may outlive the stream. `SUBPOOL_UNSUPPORTED` declines for now, and what the stream has freed
  // stays its own; not when it is synchronised or destroyed, nor with `SUBPOOL_STREAM_THREAD_BOUND`.
  subpool_status (*record)(void *stream, void **fence);
  // Makes later work wait for a fence of this table, on the device, even if the fence is released
  // first. May be null.
  subpool_status (*wait_for)(void *stream, void *fence);
  // May be null.
  void (*release_stream)(void *stream);
  subpool_status (*query)(void *fence, bool *is_complete);
  // Blocks until the fence is complete.
  subpool_status (*wait)(void *fence);
  // The fence may not be complete, and this must not wait. May be null.
  void (*release_fence)(void *fence);
} subpool_stream_ops;

// A block, as it was when it was looked up.
typedef struct subpool_info {
  size_t struct_size;
  void *base;
  // The usable size.
  size_t size;
  // Zero, unless the manager has `SUBPOOL_REQUESTED_SIZES`.
  size_t requested_size;
  // What the provider gave: an address, or the handle of memory without pointers.
  void *region;
  size_t region_size;
  // Of `base`, in the region.
  size_t offset;
  struct subpool_key key;
  // The manager's.
  void *tag;
  bool is_imported;
} subpool_info;

// A key's sub-pool. The mapping gets it with the manager's provider and strategy filled in.
typedef struct subpool_pool_desc {
  size_t struct_size;
  const struct subpool_provider *provider;
  // `SUBPOOL_ARENA`, or another strategy.
  uint32_t strategy;
  // `SUBPOOL_POOL_*`.
  uint32_t flags;
  // No two blocks share a unit of this many bytes. By default the USM settings', or else 8. The
  // provider's own holds if it is larger.
  size_t smallest_class;
  // A larger request goes straight to the provider. By default the manager's, or 0 for shared memory
  // without concurrent access.
  size_t largest_pooled;
  // For `SUBPOOL_POOL_PREFER_NODE` and `SUBPOOL_POOL_REQUIRE_NODE`.
  uint32_t node;
} subpool_pool_desc;

// A request that has found no memory, and what its manager holds.
typedef struct subpool_shortage {
  size_t struct_size;
  size_t size;
  size_t align;
  // The maximum size, if that is the limit that was met. Zero if the device is full.
  size_t max_size;
  size_t live;
  size_t pending;
  size_t idle;
  // How often the callback has had this request tried again.
  size_t retries;
  // Of the request's sub-pool.
  size_t largest_hole;
  // One of `SUBPOOL_CAUSE_*`.
  uint32_t cause;
} subpool_shortage;

typedef struct subpool_manager_desc {
  size_t struct_size;
  // For every key, unless the mapping names another.
  const struct subpool_provider *provider;
  // `SUBPOOL_ARENA`, or another strategy.
  uint32_t strategy;
  // Any from `SUBPOOL_ZEROED` to `SUBPOOL_NO_SANITIZERS`.
  uint32_t flags;
  // Changes a key's sub-pool on its first use, or refuses the key. May be null.
  subpool_status (*mapping)(void *user, struct subpool_key key, struct subpool_pool_desc *pool);
  // Called before a request fails for lack of memory. It may free blocks and allocate under other
  // keys, and returns whether to try again. May be null.
  bool (*on_shortage)(void *user, struct subpool_key key, const struct subpool_shortage *shortage);
  // The last call with `user`, once the manager and its blocks have gone. May be null.
  void (*release)(void *user);
  void *user;
  // What lookup reports for the manager's blocks.
  void *tag;
  // Reserved bytes never pass this.
  size_t max_size;
  // The most idle bytes kept; 1 keeps none. By default the context's limit.
  size_t cache_limit;
  // Automatic release never goes below this.
  size_t release_threshold;
  // A larger request goes straight to the provider. By default the USM settings' or the strategy's.
  size_t largest_pooled;
  // The least that an arena or a buddy pool grows by, while memory is not short.
  size_t smallest_region;
  // How long a request that would otherwise fail waits for pending frees. 1000 by default.
  uint64_t pending_timeout_ms;
  // A file to record every call in, for `subpool replay`. May be null. No other manager may be writing it.
  const char *log_path;
  // Leaves this many bytes of each device free. A request that would take them is as one on a full device.
  size_t headroom;
} subpool_manager_desc;

// The counters of a manager or of a sub-pool, in bytes or calls. Exact whenever no call is in flight,
// but for `peak_used`, which can lag.
typedef struct subpool_stats {
  size_t struct_size;
  // The usable bytes of live blocks.
  size_t used;
  // Freed, and not yet seen complete.
  size_t pending;
  size_t idle;
  // Held from the provider.
  size_t reserved;
  // Given back by sub-pools that sleep.
  size_t asleep;
  size_t peak_used;
  size_t peak_reserved;
  // All that has stopped being reserved so far.
  uint64_t released;
  uint64_t provider_allocations;
  uint64_t provider_frees;
  uint64_t pages_moved;
  // How many blocks have been handed out.
  uint64_t allocations;
  // The largest request that has been served, rounded up to its block's size.
  size_t largest_request;
  // The largest run of idle or pending bytes that one block could have without growth.
  size_t largest_hole;
} subpool_stats;

// What a provider of the caller's can do for one key.
typedef struct subpool_capabilities {
  size_t struct_size;
  // `SUBPOOL_CPU_ACCESS`, `SUBPOOL_FRESH_IS_ZERO`, `SUBPOOL_POINTERLESS` and `SUBPOOL_CONCURRENT_ACCESS`.
  uint32_t flags;
  // The step of region sizes: a power of two from 4096, the default.
  size_t granularity;
  // The largest alignment that `allocate` honours, 4096 by default. The manager pads for more.
  size_t max_align;
  // The size of the largest region.
  size_t max_size;
  // The size of a page, if there is virtual memory: a power of two from 4096.
  size_t page_size;
  // The most addresses to reserve at a time. Twice the device's memory is good.
  size_t range_size;
  // No two blocks may share a unit of this many bytes: a power of two up to 4096.
  size_t smallest_class;
  // The size of the largest region that blocks may share.
  size_t largest_shared_region;
} subpool_capabilities;

// A provider's callbacks. Only `allocate` and `free` are required. Each gets back exactly what it gave,
// and changes nothing if it fails.
typedef struct subpool_provider_ops {
  size_t struct_size;
  // Fills in what differs from the defaults, on a key's first use.
  subpool_status (*describe)(void *user,
                             struct subpool_key key,
                             struct subpool_capabilities *capabilities);
  subpool_status (*allocate)(void *user,
                             struct subpool_key key,
                             size_t size,
                             size_t align,
                             void **region);
  subpool_status (*free)(void *user, struct subpool_key key, void *region, size_t size);
  // Returns once the bytes are zero. Not needed with CPU access.
  subpool_status (*zero)(void *user, struct subpool_key key, void *start, size_t size);
  // Returns once the bytes are copied, to or from the host's heap. For sleep without CPU access.
  subpool_status (*copy)(void *user, struct subpool_key key, void *to, const void *from, size_t size);
  // These four are virtual memory. `map` and `unmap` get one page at a time.
  subpool_status (*reserve)(void *user,
                            struct subpool_key key,
                            size_t size,
                            size_t align,
                            void **range);
  subpool_status (*unreserve)(void *user, struct subpool_key key, void *range, size_t size);
  subpool_status (*map)(void *user, struct subpool_key key, void *start, size_t size);
  subpool_status (*unmap)(void *user, struct subpool_key key, void *start, size_t size);
  // The last call, once the provider's handle and all its memory have gone.
  void (*release)(void *user);
  // Says how many bytes the key's device has free, for a manager with a headroom.
  subpool_status (*free_memory)(void *user, struct subpool_key key, size_t *bytes);
} subpool_provider_ops;

#define SUBPOOL_OK 0

// A null pointer, a short struct, or a setting that is out of range.
#define SUBPOOL_INVALID_ARGUMENT 1

#define SUBPOOL_INVALID_SIZE 2

#define SUBPOOL_INVALID_ALIGNMENT 3

// A foreign, interior or already freed pointer. Nothing has changed.
#define SUBPOOL_INVALID_POINTER 4

// There is no room under the maximum size.
#define SUBPOOL_LIMIT_EXCEEDED 5

// The device is full. From a provider, this makes the manager release idle memory and try again.
#define SUBPOOL_OUT_OF_MEMORY 6

#define SUBPOOL_UNSUPPORTED 7

// A provider, a stream or a fence failed for another reason.
#define SUBPOOL_PROVIDER_FAILED 8

#define SUBPOOL_IO_FAILED 9

#define SUBPOOL_ASLEEP 10

// The handle of a shared block is stale, cut short or foreign.
#define SUBPOOL_INVALID_HANDLE 11

// A fault in the library.
#define SUBPOOL_INTERNAL 12

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Waits for pending frees first, and then ends the handle, even if it returns an error that had no
// caller so far. `live_blocks` may be null, and is set in any case.
subpool_status subpool_manager_close(struct subpool_manager *manager, size_t *live_blocks);

// The same, and calls `visit`, which may be null, with each block that is still live.
subpool_status subpool_manager_close_with(struct subpool_manager *manager,
                                          void (*visit)(void *user, const struct subpool_leak *leak),
                                          void *user);

// Gives a live block a name, which is copied. It does nothing unless the manager has `SUBPOOL_ORIGINS`.
subpool_status subpool_manager_name_block(const struct subpool_manager *manager,
                                          const void *ptr,
                                          const char *name);

// `desc` may be null.
subpool_status subpool_context_create(const struct subpool_context_desc *desc,
                                      struct subpool_context **out);

// Ends the handle. Its managers and their blocks stay valid.
void subpool_context_destroy(struct subpool_context *context);

// Does what a background thread would: lets idle memory decay, takes back what streams have finished
// with, also for managers that have ended.
subpool_status subpool_context_maintain(const struct subpool_context *context);

// Has a thread maintain the managers, and release memory that stays idle for `seconds` or up to twice that.
// It calls providers and streams, but not during a capture. Zero stops it, as does the end of the context's
// handle: it makes no call after either.
subpool_status subpool_context_release_when_idle(const struct subpool_context *context,
                                                 uint32_t seconds);

// Frees a block whose work is done or, if `stream` is not null, is ordered before that stream's later
// work. That stream can reuse it at once. A null `ptr` does nothing.
subpool_status subpool_free(const struct subpool_context *context,
                            void *ptr,
                            const struct subpool_stream *stream);

// Frees a block once the work now on each of the streams is done.
subpool_status subpool_free_after_streams(const struct subpool_context *context,
                                          void *ptr,
                                          const struct subpool_stream *const *streams,
                                          size_t count);

// Frees a block once all the fences have completed, as for an out-of-order queue. Of `ops`, only the
// fences' callbacks count. The fences are the library's to release, unless the result is
// `SUBPOOL_INVALID_ARGUMENT`.
subpool_status subpool_free_after_fences(const struct subpool_context *context,
                                         void *ptr,
                                         const struct subpool_stream_ops *ops,
                                         void *const *fences,
                                         size_t count);

// Describes the live block that contains `ptr`, or returns `SUBPOOL_INVALID_POINTER`. Any address may be
// asked about at any time.
subpool_status subpool_lookup(const struct subpool_context *context,
                              const void *ptr,
                              struct subpool_info *out);

// Reserves `capacity` bytes of addresses in a pool that has virtual memory, and is not private.
subpool_status subpool_growable_create(const struct subpool_pool *pool,
                                       size_t capacity,
                                       struct subpool_growable **out);

// Gives the block's first byte, and how many bytes are committed. Either output may be null.
subpool_status subpool_growable_get(const struct subpool_growable *block,
                                    void **ptr,
                                    size_t *committed);

// Puts memory behind each 4 KiB that the range touches and that has none, for the later work of `stream`
// or, if that is null, for anyone. If it fails, nothing has changed.
subpool_status subpool_growable_commit(const struct subpool_growable *block,
                                       size_t offset,
                                       size_t size,
                                       const struct subpool_stream *stream);

// Gives up the memory of each whole 4 KiB in the range, after the work that is now on `stream`. If that is
// null, all work on those bytes must be done.
subpool_status subpool_growable_decommit(const struct subpool_growable *block,
                                         size_t offset,
                                         size_t size,
                                         const struct subpool_stream *stream);

// All work on what is still committed must be done.
void subpool_growable_destroy(struct subpool_growable *block);

// The key that Unified Runtime would use: host memory has no device, and read-only counts for shared
// memory only.
struct subpool_key subpool_usm_key(uint32_t memory_type,
                                   uint64_t device,
                                   bool read_only);

// It reserves nothing until a key is used.
subpool_status subpool_manager_create(const struct subpool_context *context,
                                      const struct subpool_manager_desc *desc,
                                      struct subpool_manager **out);

// Ends the handle, and never waits. Idle memory goes now, and the rest as it is freed.
void subpool_manager_destroy(struct subpool_manager *manager);

// Ends the handle, and never calls a provider or a fence again: for a driver that is already unloaded.
void subpool_manager_abandon(struct subpool_manager *manager);

// Allocates at least `size` bytes at a multiple of `align`. If `stream` is not null, the block is for that
// stream's later work, and its earlier work may still be using it.
subpool_status subpool_allocate(const struct subpool_manager *manager,
                                struct subpool_key key,
                                size_t size,
                                size_t align,
                                const struct subpool_stream *stream,
                                void **out);

// Retires the sub-pool of `key`, if it has one. Its live blocks stay valid.
subpool_status subpool_manager_remove(const struct subpool_manager *manager,
                                      struct subpool_key key);

// Releases idle memory, as far as it can without leaving fewer than `keep` bytes reserved, and flushes
// the log.
subpool_status subpool_manager_trim(const struct subpool_manager *manager,
                                    size_t keep);

// Writes out what the log has buffered, and returns its first failure.
subpool_status subpool_manager_flush_log(const struct subpool_manager *manager);

subpool_status subpool_manager_stats(const struct subpool_manager *manager,
                                     struct subpool_stats *out);

// Calls `visit` for each run of addresses that has memory behind it, or will once its pool wakes.
subpool_status subpool_manager_extents(const struct subpool_manager *manager,
                                       void (*visit)(void *user,
                                                     struct subpool_key key,
                                                     size_t address,
                                                     size_t size),
                                       void *user);

subpool_status subpool_manager_reset_peaks(const struct subpool_manager *manager);

// Gives the maximum size, which is `SIZE_MAX` if there is none, and the release threshold. Either
// output may be null.
subpool_status subpool_manager_limits(const struct subpool_manager *manager,
                                      size_t *max_size,
                                      size_t *release_threshold);

// Zero is for none. Refused if more than `bytes` stay reserved once idle memory has gone.
subpool_status subpool_manager_set_max_size(const struct subpool_manager *manager, size_t bytes);

// The same, but never refused: the manager takes no more memory until it is below `bytes`.
subpool_status subpool_manager_set_soft_max_size(const struct subpool_manager *manager,
                                                 size_t bytes);

subpool_status subpool_manager_set_release_threshold(const struct subpool_manager *manager,
                                                     size_t bytes);

subpool_status subpool_manager_set_tag(const struct subpool_manager *manager, void *tag);

// The sub-pool of `key`, which is made if need be.
subpool_status subpool_pool_get(const struct subpool_manager *manager,
                                struct subpool_key key,
                                struct subpool_pool **out);

// A new private pool, with the provider of `key`. Its memory stays mapped where it is, and no other pool
// gets it, until its handle, its routes and its blocks have gone. Several graphs may share one.
subpool_status subpool_pool_create_private(const struct subpool_manager *manager,
                                           struct subpool_key key,
                                           struct subpool_pool **out);

// The same with memory from `provider`, unless that is null. With `SUBPOOL_POOL_REGIONS` in `flags`, each
// growth is a region of its own.
subpool_status subpool_pool_create_private_with(const struct subpool_manager *manager,
                                                struct subpool_key key,
                                                const struct subpool_provider *provider,
                                                uint32_t flags,
                                                struct subpool_pool **out);

void subpool_pool_destroy(struct subpool_pool *pool);

// As `subpool_allocate`, without the search for the key.
subpool_status subpool_pool_allocate(const struct subpool_pool *pool,
                                     size_t size,
                                     size_t align,
                                     const struct subpool_stream *stream,
                                     void **out);

// The same, only from memory that the pool has ready. It gives null where the pool would have to grow or
// to move pages.
subpool_status subpool_pool_reuse(const struct subpool_pool *pool,
                                  size_t size,
                                  size_t align,
                                  const struct subpool_stream *stream,
                                  void **out);

subpool_status subpool_pool_stats(const struct subpool_pool *pool, struct subpool_stats *out);

// Gives back the pool's memory while its blocks keep their addresses. Nothing may use them until it has
// woken. Meanwhile allocating fails, and freeing works.
subpool_status subpool_pool_sleep(const struct subpool_pool *pool,
                                  bool keep_contents);

// If there is no room, the pool sleeps on, and can be woken later.
subpool_status subpool_pool_wake(const struct subpool_pool *pool);

// Serves in a private pool what is allocated under its key on `stream` or, if that is null, by this thread.
subpool_status subpool_route_begin(const struct subpool_pool *pool,
                                   const struct subpool_stream *stream,
                                   struct subpool_route **out);

// The same for a stream that is about to be captured into a graph. Until the route ends, after the
// capture, no call is made that would be illegal in it.
subpool_status subpool_route_capture(const struct subpool_pool *pool,
                                     const struct subpool_stream *stream,
                                     struct subpool_route **out);

void subpool_route_end(struct subpool_route *route);

// From a pool's first checkpoint on, none of its pages moves.
subpool_status subpool_checkpoint_create(const struct subpool_pool *pool,
                                         struct subpool_checkpoint **out);

// Makes exactly the checkpoint's blocks live, at their old addresses. No other call on the pool may be in
// flight, and all work on the blocks that go must be ordered before any later use. `changed`, which may be
// null, hears of each block that has gone, and then of each that is back.
subpool_status subpool_checkpoint_restore(const struct subpool_pool *pool,
                                          const struct subpool_checkpoint *checkpoint,
                                          void (*changed)(void *user, void *ptr, bool is_live),
                                          void *user);

void subpool_checkpoint_destroy(struct subpool_checkpoint *checkpoint);

// The host's memory, whatever the key.
subpool_status subpool_provider_host(struct subpool_provider **out);

// The memory of one CUDA device, whatever the key's. `context` is a `CUcontext` that outlives all of it,
// or null for the primary context of the device `ordinal`.
subpool_status subpool_provider_cuda(uint32_t ordinal,
                                     void *context,
                                     struct subpool_provider **out);

// Names the other CUDA devices that may use the provider's pages, those that are mapped already too. Until
// then, they are all that can reach it.
subpool_status subpool_provider_cuda_set_peers(const struct subpool_provider *provider,
                                               const uint32_t *ordinals,
                                               size_t count);

// The memory of a Level Zero context, whose handles outlive all of it.
subpool_status subpool_provider_level_zero(void *driver,
                                           void *context,
                                           void *const *devices,
                                           size_t device_count,
                                           struct subpool_provider **out);

// Gives the host's NUMA node that is nearest to a device of a CUDA or Level Zero provider, or -1 if none is
// known. `device` is as in a key.
subpool_status subpool_provider_nearest_node(const struct subpool_provider *provider,
                                             uint64_t device,
                                             int32_t *node);

// Memory from callbacks, which get `user`. The table is copied.
subpool_status subpool_provider_create(const struct subpool_provider_ops *ops,
                                       void *user,
                                       struct subpool_provider **out);

// Ends the handle. The managers and streams that use the provider keep it.
void subpool_provider_destroy(struct subpool_provider *provider);

// Exports the block that starts at `ptr`. It can be freed as usual: its memory is then kept until the
// export has ended, and every importer has closed it or ended. A context's first export starts a thread.
subpool_status subpool_export_begin(const struct subpool_context *context,
                                    void *ptr,
                                    struct subpool_export **out);

// Gives the plain bytes to send to another process. They last as long as the export.
subpool_status subpool_export_handle(const struct subpool_export *exported,
                                     const void **bytes,
                                     size_t *size);

// Makes the handle stale. Those who have opened the block keep it.
void subpool_export_end(struct subpool_export *exported);

// Opens another process's block, through the provider of `pool`. `subpool_lookup` gives its size.
subpool_status subpool_import_open(const struct subpool_pool *pool,
                                   const void *bytes,
                                   size_t size,
                                   void **ptr,
                                   struct subpool_import **out);

// Ends the handle, even if it fails. All work on the block must be done.
subpool_status subpool_import_close(struct subpool_import *imported);

// The cause of this thread's last failure, in words. It lasts until the next.
const char *subpool_last_error(void);

// The driver's own code in this thread's last failure, or zero.
int64_t subpool_last_driver_code(void);

// What was held at this thread's last failure, if that was for lack of memory. If not, it returns false.
bool subpool_last_shortage(struct subpool_shortage *out);

// For a callback: `return subpool_fail(status, code, "why");` gives its failure a driver's code, or
// zero, and a message, which is copied.
subpool_status subpool_fail(subpool_status status, int64_t driver_code, const char *message);

// Registers a queue of the caller's own kind. The table is copied.
subpool_status subpool_stream_create(const struct subpool_stream_ops *ops,
                                     void *stream,
                                     struct subpool_stream **out);

// Registers a `CUstream` of a CUDA provider, which may be null. Or, with its `device`, an in-order
// immediate command list of a Level Zero provider, which nothing else uses during a call that names it.
subpool_status subpool_stream_wrap(const struct subpool_provider *provider,
                                   uint64_t device,
                                   void *native,
                                   struct subpool_stream **out);

// Waits for the stream's work, and releases idle memory down to each manager's release threshold.
subpool_status subpool_stream_synchronize(const struct subpool_stream *stream);

// Records a last fence and ends the handle, even if that fails. Call it before the queue is destroyed.
subpool_status subpool_stream_destroy(struct subpool_stream *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SUBPOOL_H */
