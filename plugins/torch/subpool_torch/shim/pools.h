// A device's pools: its own, and the private ones of graphs and of `MemPool`. Each has a part for each stream.

#pragma once

#include <set>
#include <thread>
#include <vector>

#include <c10/core/AllocatorConfig.h>

#include "manager.h"

namespace subpool_torch {

using PoolId = c10::MempoolId_t;
constexpr PoolId DEFAULT_POOL{0, 0};

// Libraries switch this setting off while they allocate what they will register, or share by the driver's handles.
inline bool is_expandable() { return c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments(); }

enum class Memory {
    // It grows in place.
    PAGES,
    // Each growth is a segment, as NCCL expects of a `MemPool`.
    REGIONS_OF_PAGES,
    // From `cudaMalloc`, or from a `MemPool`'s allocator. It cannot sleep.
    PLAIN_REGIONS,
};

// The memory that one stream has in one pool.
struct Part {
    PoolId pool;
    cudaStream_t stream;
    Memory memory;
    // Null once its pool has been released. Its regions then go as they become empty.
    std::shared_ptr<subpool_pool> handle = nullptr;
    // Null in a private pool, which keeps what is freed in it anyway.
    std::shared_ptr<subpool_stream> order = nullptr;
    // Of its key. Zero unless it has a key of its own.
    uint32_t number = 0;
    size_t blocks = 0;
    bool is_asleep = false;
};

struct Pool {
    PoolId id;
    bool is_mem_pool = false;
    Source source = nullptr;
    // With none, it stays as it is until the device has been waited for: a graph can be destroyed while it runs.
    int users = 0;
    bool has_graph = false;
    bool lends_on_shortage = false;
    bool never_splits = false;
    bool is_asleep = false;
    // By stream, thread and memory.
    std::map<std::tuple<cudaStream_t, int, Memory>, std::shared_ptr<Part>> parts = {};

    bool is_dead() const { return users == 0 && id != DEFAULT_POOL; }
};

// Tells apart the streams that have one handle. A thread that starts takes over the number of one that has ended.
inline int thread_of(cudaStream_t stream) {
    static auto *const mutex = new std::mutex;
    static auto *const taken = new std::set<int>;
    struct Number {
        int value = 1;
        Number() {
            std::lock_guard lock(*mutex);
            while (!taken->insert(value).second) value++;
        }
        ~Number() {
            std::lock_guard lock(*mutex);
            taken->erase(value);
        }
    };
    if (stream != cudaStreamPerThread) return 0;
    thread_local Number number;
    return number.value;
}

class Pools {
public:
    Pools(c10::DeviceIndex device, Manager &manager, Fences &fences, BeforeFree before_free)
        : device_(device),
          manager_(manager),
          fences_(fences),
          before_free_(std::move(before_free)),
          common_(manager.open(Manager::key(device, 0), Pages::of(device).provider())) {
        pools_.emplace(DEFAULT_POOL, Pool{DEFAULT_POOL});
    }

    // The sub-pool that opens other processes' blocks, and that all streams use if they share one.
    const std::shared_ptr<subpool_pool> &common() const { return common_; }

    std::map<PoolId, Pool> &all() { return pools_; }

    Pool &get(PoolId id) {
        auto found = pools_.find(id);
        TORCH_CHECK(found != pools_.end(), "subpool: there is no memory pool (", id.first, ", ", id.second, ")");
        return found->second;
    }

    void retain(PoolId id, Source source) {
        pools_.emplace(id, Pool{id, true, std::move(source)}).first->second.users++;
    }

    void release(PoolId id) {
        TORCH_CHECK(get(id).users > 0, "subpool: the memory pool has been released already");
        if (--get(id).users == 0) std::erase_if(scopes_, [&](const Scope &scope) { return scope.pool->id == id; });
        fences_.set_has_graphs(has_graphs());
    }

    void begin(PoolId id, std::function<bool(cudaStream_t)> filter) {
        for (const Scope &scope : scopes_)
            TORCH_CHECK(scope.pool->id != id, "beginAllocateToPool: already recording to mempool_id");
        // A graph's filter takes nothing until its capture begins, on the current stream, just after this call.
        c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device_);
        bool is_capture = !filter(current);
        Pool &pool = pools_.emplace(id, Pool{id}).first->second;
        pool.users++, pool.has_graph |= is_capture;
        scopes_.push_back({&pool, std::move(filter), is_capture ? Scope::CAPTURE : Scope::ROUTE, current});
        fences_.set_has_graphs(has_graphs());
    }

    void end(PoolId id) {
        size_t ended = std::erase_if(scopes_, [&](const Scope &scope) { return scope.pool->id == id; });
        TORCH_CHECK(ended, "endAllocatePool: not currently recording to mempool_id");
    }

    Pool &for_stream(cudaStream_t stream) {
        for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
            if (scope->kind != Scope::FAILED && scope->filter(stream)) return *scope->pool;
        }
        return pools_.begin()->second;
    }

    // The part of `pool` that serves `stream` now. If there is none, it is made if `opens`, and else null.
    std::shared_ptr<Part> part(Pool &pool, cudaStream_t stream, bool opens) {
        Memory memory = pool.source || !is_expandable() ? Memory::PLAIN_REGIONS
                        : pool.is_mem_pool              ? Memory::REGIONS_OF_PAGES
                                                        : Memory::PAGES;
        return part(pool, stream, memory, opens);
    }

    std::shared_ptr<Part> part(Pool &pool, cudaStream_t stream, Memory memory, bool opens = true) {
        std::tuple key(stream, thread_of(stream), memory);
        if (auto found = pool.parts.find(key); found != pool.parts.end()) return found->second;
        return opens ? pool.parts.emplace(key, open(pool, stream, memory)).first->second : nullptr;
    }

    // Forgets the streams that have nothing left. The device is idle, so that they can be retired.
    void drop_unused_parts() {
        std::erase_if(get(DEFAULT_POOL).parts, [&](const auto &entry) {
            Part &part = *entry.second;
            subpool_stats stats{};
            stats.struct_size = sizeof stats;
            if (part.number) subpool_pool_stats(part.handle.get(), &stats);
            if (part.blocks || part.is_asleep || stats.reserved) return false;
            part.order.reset(), part.handle.reset();
            if (part.number) subpool_manager_remove(manager_.get(), Manager::key(device_, part.number));
            return true;
        });
    }

    bool has_graphs() const {
        return std::ranges::any_of(pools_,
                                   [](const auto &entry) { return entry.second.has_graph && entry.second.users; });
    }

    // Whether the pool `id`, or any if that is the default one, has no users.
    bool has_dead(PoolId id) const {
        return std::ranges::any_of(pools_, [&](const auto &entry) {
            return entry.second.is_dead() && (id == DEFAULT_POOL || id == entry.first);
        });
    }

    // Whether waiting for the device would ruin a capture.
    bool is_capturing() { return has(Scope::CAPTURE); }

    // Whether allocations are sent to a private pool, perhaps for a capture that PyTorch does not know of.
    bool is_routing() { return is_capturing() || has(Scope::ROUTE); }

private:
    // Allocations on the streams that `filter` takes go to `pool`.
    struct Scope {
        enum Kind { ROUTE, CAPTURE, FAILED };

        Pool *pool;
        std::function<bool(cudaStream_t)> filter;
        Kind kind;
        c10::cuda::CUDAStream stream;
        std::thread::id thread = std::this_thread::get_id();

        // PyTorch never ends the scope of a capture that has failed. Only the thread that began it knows that it is
        // not about to begin or end, and only PyTorch's own streams are sure to exist.
        bool has_failed() const {
            bool is_external = stream.id() != 0 && stream.id() % 2 == 0;
            return thread == std::this_thread::get_id() && !is_external && !subpool_torch::is_capturing(stream);
        }
    };

    bool has(Scope::Kind kind) {
        for (Scope &scope : scopes_) {
            if (scope.kind == Scope::CAPTURE && scope.has_failed()) scope.kind = Scope::FAILED;
            if (scope.kind == kind) return true;
        }
        return false;
    }

    std::shared_ptr<Part> open(const Pool &pool, cudaStream_t stream, Memory memory) {
        Part part{pool.id, stream, memory};
        auto plain = memory == Memory::PLAIN_REGIONS ? regions_from(device_, pool.source, before_free_) : nullptr;
        if (pool.id != DEFAULT_POOL) {
            part.handle =
                own(subpool_pool_destroy, subpool_pool_create_private_with, manager_.get(), Manager::key(device_, 0),
                    plain.get(), memory == Memory::PAGES ? 0 : SUBPOOL_POOL_REGIONS);
        } else if (manager_.shares_streams && !plain) {
            part.handle = common_, part.order = fences_.add_stream(stream, true);
        } else {
            part.number = ++opened_;
            part.handle =
                manager_.open(Manager::key(device_, part.number), plain ? plain.get() : Pages::of(device_).provider());
            part.order = fences_.add_stream(stream, false);
        }
        return std::make_shared<Part>(std::move(part));
    }

    const c10::DeviceIndex device_;
    Manager &manager_;
    Fences &fences_;
    const BeforeFree before_free_;
    const std::shared_ptr<subpool_pool> common_;
    std::map<PoolId, Pool> pools_;
    std::vector<Scope> scopes_;
    uint32_t opened_ = 0;
};

}  // namespace subpool_torch
