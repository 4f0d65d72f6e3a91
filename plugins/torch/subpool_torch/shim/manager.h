// A manager, and the limits that PyTorch and `enable` have set on it.

#pragma once

#include <map>
#include <mutex>

#include "providers.h"

namespace subpool_torch {

// What `enable` was given, as `_Options` in Python has it.
struct Options {
    // Both are zero for none.
    size_t max_size, headroom;
    const char *log;
    bool shares_streams, replaces_pinned;
};

// Each device has one, unless a maximum size or a log spans them all.
class Manager {
public:
    explicit Manager(const Options &options)
        : shares_streams(options.shares_streams), max_size_(options.max_size ? options.max_size : SIZE_MAX) {
        subpool_manager_desc desc{};
        desc.struct_size = sizeof desc;
        desc.flags = SUBPOOL_MAY_SLEEP | (shares_streams ? SUBPOOL_DEVICE_WAITS : 0);
        desc.mapping = [](void *user, subpool_key, subpool_pool_desc *pool) -> subpool_status {
            pool->provider = static_cast<Manager *>(user)->opening_;
            pool->smallest_class = 512;
            return SUBPOOL_OK;
        };
        desc.user = this;
        desc.max_size = options.max_size;
        desc.headroom = options.headroom;
        // A job may take its part of a shared device at the start, and count on keeping it.
        desc.release_threshold = SIZE_MAX;
        // Only the caller knows whether waiting can help: during a capture it cannot.
        desc.pending_timeout_ms = 1;
        desc.log_path = options.log;
        handle_ = own(subpool_manager_destroy, subpool_manager_create, context(), &desc);
    }

    // Whether all streams of a device allocate in one sub-pool, with fences that are recorded early.
    const bool shares_streams;
    // Held by whoever uses one of its devices. It is recursive, as a `MemPool`'s allocator may call back.
    std::recursive_mutex mutex;

    subpool_manager *get() const { return handle_.get(); }

    // The library takes a key's device for that of regions from callbacks, so it is never another device's ordinal.
    static subpool_key key(c10::DeviceIndex device, uint32_t number) {
        return {SUBPOOL_MEMORY_DEVICE, number, FIRST_DEVICE + device};
    }
    static c10::DeviceIndex device_of(subpool_key key) { return key.device - FIRST_DEVICE; }

    std::shared_ptr<subpool_pool> open(subpool_key key, const subpool_provider *provider) {
        opening_ = provider;
        return own(subpool_pool_destroy, subpool_pool_get, get(), key);
    }

    subpool_stats stats() const {
        subpool_stats stats{};
        stats.struct_size = sizeof stats;
        check(subpool_manager_stats(get(), &stats));
        return stats;
    }

    bool has_one_device() const { return shares_.size() == 1; }

    // Sets what the memory fraction of `device` comes to. PyTorch lets that fall below what is in use.
    void set_share(c10::DeviceIndex device, size_t bytes) {
        shares_[device] = bytes;
        check(subpool_manager_set_soft_max_size(get(), limit()));
    }

    size_t limit() const {
        size_t sum = 0;
        for (auto [device, bytes] : shares_) sum += std::min(bytes, SIZE_MAX - sum);
        return std::clamp<size_t>(sum, 1, max_size_);
    }

private:
    static constexpr uint64_t FIRST_DEVICE = 1 << 16;

    // The provider of the sub-pool that is being opened.
    const subpool_provider *opening_ = nullptr;
    const size_t max_size_;
    std::shared_ptr<subpool_manager> handle_;
    std::map<c10::DeviceIndex, size_t> shares_;
};

}  // namespace subpool_torch
