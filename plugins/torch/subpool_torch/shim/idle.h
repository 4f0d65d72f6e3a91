// All that unmaps memory, or takes it from its stream. PyTorch does either only by `cudaFree`, which waits for the
// device.

#pragma once

#include "device.h"

namespace subpool_torch {

// A device that has been waited for, and is locked so that nothing more is freed on it. It is not capturing.
class Idle {
public:
    Idle(Device &device, Stack called_by) : device(device), lock_(device.manager->mutex), called_by_(called_by) {
        wait_for_device(device.index);
        device.books.stats.num_sync_all_streams++;
        device.closing_.clear();
        device.collect_recorded(true);
        device.fences.is_idle = true;
    }

    Idle(const Idle &) = delete;

    ~Idle() {
        if (has_handed_over_) device.pools.drop_unused_parts();
        device.fences.is_idle = false;
        try {
            device.books.follow_segments(called_by_);
        } catch (const std::exception &error) {
            TORCH_WARN("subpool: ", error.what());
        }
    }

    Device &device;

    // Lets the library release what the streams have freed, or give it to others.
    void hand_over() {
        for (const auto &[key, part] : device.pools.get(DEFAULT_POOL).parts)
            check(subpool_stream_synchronize(part->order.get()));
        has_handed_over_ = true;
    }

    // Releases the pool `id`, or all if that is the default one, if they have no users. One that sleeps stays, as its
    // tensors could not be woken otherwise.
    void release_dead_pools(PoolId id) {
        auto is_meant = [&](PoolId other) { return id == DEFAULT_POOL || id == other; };
        auto &freed = device.in_released_pools_;
        std::set<std::shared_ptr<Part>> parts;
        for (const auto &[ptr, part] : freed) parts.insert(part);
        std::erase_if(device.pools.all(), [&](const auto &entry) {
            const auto &[other, pool] = entry;
            if (!pool.is_dead() || pool.is_asleep || !is_meant(other)) return false;
            for (const auto &[key, part] : pool.parts) parts.insert(part);
            return true;
        });
        // NCCL must hear of a segment before it goes. For a plain one, its provider sees to that.
        for (const auto &part : parts) {
            if (part->memory != Memory::REGIONS_OF_PAGES) continue;
            for (auto [start, size] : device.books.empty_regions(*part)) device.books.end_region(start, called_by_);
        }
        for (const auto &part : parts) part->handle.reset();
        for (const auto &[ptr, part] : std::exchange(freed, {})) check(subpool_free(context(), ptr, nullptr));
    }

    void empty_cache() {
        if (device.pools.is_routing()) return;
        hand_over();
        check(subpool_manager_trim(device.manager->get(), 0));
        device.has_cache_ = !device.after_capture_.empty() || device.manager->stats().pending > 0;
    }

    void sleep(Pool &pool, bool keeps_contents) {
        TORCH_CHECK(!pool.source, "subpool: a pool with an allocator of its own cannot sleep");
        for (const auto &[address, block] : device.books.blocks()) {
            TORCH_CHECK(!block.exported || block.part->pool != pool.id,
                        "subpool: a pool cannot sleep while it has a tensor that was sent to another process");
        }
        pool.is_asleep = true;
        for (const auto &[key, part] : pool.parts) {
            if (part->memory == Memory::PLAIN_REGIONS) continue;
            // NCCL's registration is of the pages, and so must end and begin with them.
            if (!std::exchange(part->is_asleep, true)) device.books.trace_regions(TraceEntry::SEGMENT_FREE, *part);
            check(subpool_pool_sleep(part->handle.get(), keeps_contents));
        }
    }

    void wake(Pool &pool) {
        for (const auto &[key, part] : pool.parts) {
            if (!part->is_asleep) continue;
            check(subpool_pool_wake(part->handle.get()));
            part->is_asleep = false;
            device.books.trace_regions(TraceEntry::SEGMENT_ALLOC, *part);
        }
        pool.is_asleep = false;
    }

private:
    std::lock_guard<std::recursive_mutex> lock_;
    const Stack called_by_;
    bool has_handed_over_ = false;
};

}  // namespace subpool_torch
