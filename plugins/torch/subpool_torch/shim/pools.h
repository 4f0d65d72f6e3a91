// A device's pools: its own, and the private ones of graphs and of `MemPool`.

#pragma once

#include <functional>
#include <vector>

#include "manager.h"

namespace subpool_torch {

using PoolId = c10::MempoolId_t;

struct Pool {
    PoolId id;
    // Null once its last user has gone. Its memory then goes as its blocks are freed.
    std::shared_ptr<subpool_pool> handle;
    uint32_t number = 0;
    // Whether its memory is pages of ours, and not regions from a `MemPool`'s allocator.
    bool has_pages = true;
    int users = 0;
    bool lends_on_shortage = false;
    bool takes_whole_pages = false;
    bool is_asleep = false;
};

class Pools {
public:
    Pools(c10::DeviceIndex device, Manager &manager) : device_(device), manager_(manager) { open({0, 0}, nullptr); }

    const std::map<PoolId, std::shared_ptr<Pool>> &all() const { return pools_; }

    const std::shared_ptr<Pool> &get(PoolId id) const {
        auto found = pools_.find(id);
        TORCH_CHECK(found != pools_.end(), "subpool: there is no memory pool (", id.first, ", ", id.second, ")");
        return found->second;
    }

    void retain(PoolId id, Source source) {
        if (!pools_.count(id)) open(id, std::move(source));
        get(id)->users++;
    }

    void release(PoolId id) {
        std::shared_ptr<Pool> pool = get(id);
        if (--pool->users > 0 || pool->number == 0) return;
        std::erase_if(scopes_, [&](const Scope &scope) { return scope.pool == pool; });
        pools_.erase(id);
        pool->handle.reset();
        check(subpool_manager_remove(manager_.get(), Manager::key(device_, pool->number)));
    }

    void begin(PoolId id, std::function<bool(cudaStream_t)> filter) {
        for (const Scope &scope : scopes_)
            TORCH_CHECK(scope.pool->id != id, "beginAllocateToPool: already recording to mempool_id");
        retain(id, nullptr);
        Scope scope{get(id), std::move(filter), nullptr, nullptr};
        // A graph's filter takes nothing until its capture begins, on the current stream, just after this call.
        if (c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device_); !scope.filter(current)) {
            forget_failed_captures();
            scope.captured = streams().get(current);
            subpool_route *route;
            // It is refused if the stream is capturing already, which guards it just as well.
            if (!subpool_route_capture(scope.pool->handle.get(), scope.captured->handle.get(), &route)) {
                scope.route.reset(route, subpool_route_end);
            }
        }
        scopes_.push_back(std::move(scope));
    }

    void end(PoolId id) {
        size_t ended = std::erase_if(scopes_, [&](const Scope &scope) { return scope.pool->id == id; });
        TORCH_CHECK(ended, "endAllocatePool: not currently recording to mempool_id");
    }

    const std::shared_ptr<Pool> &for_stream(cudaStream_t stream) const {
        for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
            if (scope->filter(stream)) return scope->pool;
        }
        return pools_.begin()->second;
    }

    // Whether waiting for the device would ruin a capture.
    bool is_capturing() {
        forget_failed_captures();
        return std::ranges::any_of(scopes_, [](const Scope &scope) { return bool(scope.captured); });
    }

private:
    // Allocations on the streams that `filter` takes go to `pool`.
    struct Scope {
        std::shared_ptr<Pool> pool;
        std::function<bool(cudaStream_t)> filter;
        Streams::Ref captured;
        std::shared_ptr<subpool_route> route;
    };

    void open(PoolId id, Source source) {
        auto theirs = source ? provider_from(std::move(source)) : nullptr;
        auto handle = manager_.open(Manager::key(device_, opened_), theirs ? theirs.get() : provider_of(device_));
        pools_[id] = std::make_shared<Pool>(Pool{id, std::move(handle), opened_++, !theirs});
    }

    // PyTorch never ends the scope of a capture that has failed.
    void forget_failed_captures() {
        for (Scope &scope : scopes_) {
            if (scope.captured && !scope.captured->is_capturing()) scope.route.reset(), scope.captured.reset();
        }
    }

    const c10::DeviceIndex device_;
    Manager &manager_;
    std::map<PoolId, std::shared_ptr<Pool>> pools_;
    std::vector<Scope> scopes_;
    uint32_t opened_ = 0;
};

}  // namespace subpool_torch
