// Where a device's memory comes from: pages of the driver's, or regions of an allocator's.

#pragma once

#include <functional>
#include <vector>

#include <c10/cuda/CUDACachingAllocator.h>

#include "fences.h"

namespace subpool_torch {

constexpr size_t PAGE = 2 << 20;

// A device's pages. Other devices cannot use them until they are let in.
class Pages {
public:
    static Pages &of(c10::DeviceIndex device) {
        static Pages *all[C10_COMPILE_TIME_MAX_GPUS];
        std::lock_guard lock(mutex_);
        if (!all[device]) all[device] = new Pages(device);
        return *all[device];
    }

    const subpool_provider *provider() const { return provider_.get(); }

    void let_in(c10::DeviceIndex peer) {
        std::lock_guard lock(mutex_);
        std::vector<uint32_t> peers = peers_;
        peers.push_back(peer);
        check(subpool_provider_cuda_set_peers(provider(), peers.data(), peers.size()));
        peers_ = std::move(peers);
    }

private:
    explicit Pages(c10::DeviceIndex device)
        : provider_(own(subpool_provider_destroy, subpool_provider_cuda, device, nullptr)) {
        check(subpool_provider_cuda_set_peers(provider(), nullptr, 0));
    }

    static inline std::mutex mutex_;
    std::shared_ptr<subpool_provider> provider_;
    std::vector<uint32_t> peers_;
};

// The allocator of a `MemPool`, or null for `cudaMalloc`.
using Source = std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator>;

// Is told of a region that is about to be freed, and says whether it may be now. If not, it is offered again later.
using BeforeFree = std::function<bool(void *)>;

inline std::shared_ptr<subpool_provider> regions_from(c10::DeviceIndex device, Source source, BeforeFree before_free) {
    struct User {
        c10::DeviceIndex device;
        Source source;
        BeforeFree before_free;

        void *allocate(size_t size) const {
            if (source) return source->raw_alloc(size);
            void *region = nullptr;
            cudaError_t error = cudaMalloc(&region, size);
            if (error == cudaErrorMemoryAllocation) return (void)cudaGetLastError(), nullptr;
            C10_CUDA_CHECK(error);
            return region;
        }

        void free(void *region) const {
            if (source) source->raw_delete(region);
            else C10_CUDA_CHECK(cudaFree(region));
        }
    };
    static constexpr auto call = [](void *user, auto calls) -> subpool_status {
        try {
            c10::cuda::CUDAGuard guard(static_cast<User *>(user)->device);
            Relaxed relaxed;
            return calls(*static_cast<User *>(user));
        } catch (const c10::OutOfMemoryError &error) {
            return subpool_fail(SUBPOOL_OUT_OF_MEMORY, 0, error.what_without_backtrace());
        } catch (const std::exception &error) {
            return subpool_fail(SUBPOOL_PROVIDER_FAILED, 0, error.what());
        }
    };
    subpool_provider_ops ops{};
    ops.struct_size = sizeof ops;
    ops.describe = [](void *, subpool_key, subpool_capabilities *capabilities) -> subpool_status {
        capabilities->granularity = PAGE;
        return SUBPOOL_OK;
    };
    ops.allocate = [](void *user, subpool_key, size_t size, size_t, void **region) {
        return call(user, [&](User &from) {
            if ((*region = from.allocate(size))) return SUBPOOL_OK;
            return subpool_fail(SUBPOOL_OUT_OF_MEMORY, 0, "the device has no room for another segment");
        });
    };
    ops.free = [](void *user, subpool_key, void *region, size_t) {
        return call(user, [&](User &to) {
            return to.before_free(region) ? (to.free(region), SUBPOOL_OK) : SUBPOOL_UNSUPPORTED;
        });
    };
    ops.free_memory = [](void *user, subpool_key, size_t *bytes) {
        return call(user, [&](User &) {
            size_t total;
            C10_CUDA_CHECK(cudaMemGetInfo(bytes, &total));
            return SUBPOOL_OK;
        });
    };
    ops.release = [](void *user) { delete static_cast<User *>(user); };
    return own(subpool_provider_destroy, subpool_provider_create, &ops,
               new User{device, std::move(source), std::move(before_free)});
}

}  // namespace subpool_torch
