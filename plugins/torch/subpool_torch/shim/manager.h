// A manager, and the limits that PyTorch and `enable` have set on it.

#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <c10/cuda/CUDACachingAllocator.h>

#include "streams.h"

namespace subpool_torch {

constexpr size_t PAGE = 2 << 20;

using Source = std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator>;

// The memory of a `MemPool` that has an allocator of its own.
inline std::shared_ptr<subpool_provider> provider_from(Source source) {
    subpool_provider_ops ops{};
    ops.struct_size = sizeof ops;
    ops.describe = [](void *, subpool_key, subpool_capabilities *capabilities) -> subpool_status {
        capabilities->granularity = PAGE;
        return SUBPOOL_OK;
    };
    ops.allocate = [](void *user, subpool_key key, size_t size, size_t, void **region) -> subpool_status {
        try {
            c10::cuda::CUDAGuard device(key.device - 1);
            c10::cuda::CUDAStreamCaptureModeGuard mode(cudaStreamCaptureModeRelaxed);
            *region = (*static_cast<Source *>(user))->raw_alloc(size);
            return *region ? SUBPOOL_OK : SUBPOOL_OUT_OF_MEMORY;
        } catch (const std::exception &error) {
            return subpool_fail(SUBPOOL_PROVIDER_FAILED, 0, error.what());
        }
    };
    ops.free = [](void *user, subpool_key, void *region, size_t) -> subpool_status {
        try {
            (*static_cast<Source *>(user))->raw_delete(region);
            return SUBPOOL_OK;
        } catch (const std::exception &error) {
            return subpool_fail(SUBPOOL_PROVIDER_FAILED, 0, error.what());
        }
    };
    ops.release = [](void *user) { delete static_cast<Source *>(user); };
    return own(subpool_provider_destroy, subpool_provider_create, &ops, new Source(std::move(source)));
}

// Each device has one, unless a maximum size or a log spans them all.
class Manager {
public:
    Manager(size_t max_size, const char *log) : max_size_(max_size ? max_size : SIZE_MAX) {
        subpool_manager_desc desc{};
        desc.struct_size = sizeof desc;
        desc.flags = SUBPOOL_MAY_SLEEP;
        desc.mapping = [](void *, subpool_key, subpool_pool_desc *pool) -> subpool_status {
            pool->provider = opening;
            pool->smallest_class = 512;
            return SUBPOOL_OK;
        };
        desc.max_size = max_size;
        // Only the caller knows whether waiting can help: during a capture it cannot.
        desc.pending_timeout_ms = 1;
        desc.log_path = log;
        handle_ = own(subpool_manager_destroy, subpool_manager_create, context(), &desc);
    }

    subpool_manager *get() const { return handle_.get(); }

    // Pool 0 is the device's own. The others are private.
    static subpool_key key(c10::DeviceIndex device, uint32_t pool) {
        return {SUBPOOL_MEMORY_DEVICE, pool, device + 1u};
    }

    std::shared_ptr<subpool_pool> open(subpool_key key, const subpool_provider *provider) {
        opening = provider;
        return own(subpool_pool_destroy, key.access ? subpool_pool_create_private : subpool_pool_get, get(), key);
    }

    subpool_stats stats() const {
        subpool_stats stats{};
        stats.struct_size = sizeof stats;
        check(subpool_manager_stats(get(), &stats));
        return stats;
    }

    bool has_one_device() {
        std::lock_guard lock(mutex_);
        return shares_.size() == 1;
    }

    // Sets what the memory fraction of `device` comes to.
    void set_share(c10::DeviceIndex device, size_t bytes) {
        std::lock_guard lock(mutex_);
        shares_[device] = bytes;
        lower();
    }

    size_t limit() {
        std::lock_guard lock(mutex_);
        size_t sum = 0;
        for (auto [device, bytes] : shares_) sum += std::min(bytes, SIZE_MAX - sum);
        return std::clamp<size_t>(sum, 1, max_size_);
    }

    // PyTorch lets a limit fall below what is in use. The maximum size then follows as memory is freed.
    void enforce_limit() {
        if (!is_over_limit_) return;
        std::lock_guard lock(mutex_);
        lower();
    }

private:
    void lower() {
        is_over_limit_ = subpool_manager_set_max_size(get(), limit()) != SUBPOOL_OK;
        if (is_over_limit_) subpool_manager_set_max_size(get(), std::max(limit(), stats().reserved));
    }

    // The provider of the pool that this thread is opening.
    static inline thread_local const subpool_provider *opening;

    const size_t max_size_;
    std::shared_ptr<subpool_manager> handle_;
    std::recursive_mutex mutex_;
    std::map<c10::DeviceIndex, size_t> shares_;
    std::atomic<bool> is_over_limit_ = false;
};

}  // namespace subpool_torch
