// A device's blocks and memory, as PyTorch's statistics and snapshots describe them.

#pragma once

#include <torch/headeronly/version.h>

#include "history.h"

namespace subpool_torch {

// PyTorch counts blocks up to this size as small.
constexpr size_t LARGEST_SMALL = 1 << 20;

struct Block {
    size_t requested;
    // The request, rounded as PyTorch rounds it.
    size_t size;
    std::shared_ptr<Pool> pool;
    // Its own stream, and then those of `record_stream`.
    c10::SmallVector<Streams::Ref, 2> streams;
    Stack stack;
    std::shared_ptr<subpool_export> exported;
};

// A run of addresses with memory behind it.
struct Segment {
    size_t address, end;
    PoolId pool;
    bool has_pages, is_small, is_asleep;
};

class Books {
public:
    Books(c10::DeviceIndex device, Manager &manager, const Pools &pools)
        : device_(device), manager_(manager), pools_(pools) {
        stats.max_split_size = -1;
    }

    DeviceStats stats;
    History history;

    const std::map<size_t, Block> &blocks() const { return blocks_; }

    // The block that contains `ptr`, with its address, or null.
    std::pair<const size_t, Block> *find(const void *ptr) {
        size_t address = reinterpret_cast<size_t>(ptr);
        auto after = blocks_.upper_bound(address);
        return after != blocks_.begin() && address - (--after)->first < after->second.size ? &*after : nullptr;
    }

    void add(void *ptr, Block block, const Stack &stack) {
        count(block, &Stat::increase);
        const Block &added = blocks_.emplace(reinterpret_cast<size_t>(ptr), std::move(block)).first->second;
        follow_segments(stack);
        trace(TraceEntry::ALLOC, ptr, added, stack);
    }

    Block remove(void *ptr, const Stack &stack) {
        auto entry = blocks_.extract(reinterpret_cast<size_t>(ptr));
        TORCH_CHECK(entry, "invalid device pointer: ", ptr);
        count(entry.mapped(), &Stat::decrease);
        for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
            trace(action, ptr, entry.mapped(), stack);
        return std::move(entry.mapped());
    }

    void trace(TraceEntry::Action action, size_t address, size_t size, cudaStream_t stream, PoolId pool,
               const Stack &stack, const std::string &note = "") {
        if (!history.is_followed()) return;
        history.add(
            TraceEntry(action, device_, address, size, stream, pool, c10::getApproximateTime(), stack, "", note));
    }

    // Puts into the trace what has been mapped and unmapped since the last call.
    void follow_segments(const Stack &stack) {
        if (history.is_followed()) refresh(stack);
    }

    // Brings the segments and the counts of reserved memory up to date.
    const std::vector<Segment> &refresh(const Stack &stack = nullptr) {
        subpool_stats now = manager_.stats();
        auto changes = [](const subpool_stats &s) {
            return std::tuple(s.provider_allocations, s.provider_frees, s.pages_moved, s.asleep);
        };
        if (changes(now) == changes(seen_)) return segments_;

        std::vector<Segment> segments = read_segments();
        trace_difference(segments_, segments, TraceEntry::SEGMENT_UNMAP, TraceEntry::SEGMENT_FREE, stack);
        trace_difference(segments, segments_, TraceEntry::SEGMENT_MAP, TraceEntry::SEGMENT_ALLOC, stack);
        segments_ = std::move(segments);
        count_reserved(now);
        seen_ = now;
        return segments_;
    }

    void reset(void (Stat::*reset)()) {
        refresh();
        for (StatArray *array : {&stats.allocation, &stats.segment, &stats.active, &stats.allocated_bytes,
                                 &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes}) {
            for (Stat &stat : *array) (stat.*reset)();
        }
#if TORCH_VERSION_MINOR >= 13
        for (auto &[id, array] : stats.reserved_bytes_by_private_pools) {
            for (Stat &stat : array) (stat.*reset)();
        }
#endif
    }

    SegmentInfo describe(const Segment &segment) const {
        SegmentInfo info;
        info.device = device_, info.address = segment.address, info.total_size = segment.end - segment.address;
        info.is_large = !segment.is_small, info.is_expandable = segment.has_pages,
        info.owner_private_pool_id = segment.pool;
        size_t next = segment.address;
        auto idle_until = [&](size_t address) {
            if (address > next) info.blocks.emplace_back().size = address - next;
        };
        for (const auto &[address, block] :
             std::ranges::subrange(blocks_.lower_bound(next), blocks_.lower_bound(segment.end))) {
            idle_until(address);
            BlockInfo &live = info.blocks.emplace_back();
            live.size = block.size, live.requested_size = block.requested, live.context_when_allocated = block.stack;
            live.allocated = live.active = true;
            info.requested_size += block.requested, info.allocated_size += block.size, info.active_size += block.size;
            next = address + block.size;
        }
        idle_until(segment.end);
        return info;
    }

private:
    // The entries of a `StatArray`.
    enum { ALL, SMALL, LARGE };
    using Bytes = std::array<size_t, 3>;

    void count(const Block &block, void (Stat::*change)(size_t)) {
        for (int kind : {ALL, block.size <= LARGEST_SMALL ? SMALL : LARGE}) {
            (stats.allocation[kind].*change)(1), (stats.active[kind].*change)(1);
            (stats.allocated_bytes[kind].*change)(block.size), (stats.active_bytes[kind].*change)(block.size);
            (stats.requested_bytes[kind].*change)(block.requested);
        }
    }

    void trace(TraceEntry::Action action, void *ptr, const Block &block, const Stack &stack) {
        trace(action, reinterpret_cast<size_t>(ptr), block.requested, block.streams[0]->native, block.pool->id, stack);
    }

    std::vector<Segment> read_segments() const {
        std::vector<std::tuple<subpool_key, size_t, size_t>> extents;
        auto visit = [](void *user, subpool_key key, size_t address, size_t size) {
            static_cast<decltype(extents) *>(user)->emplace_back(key, address, address + size);
        };
        check(subpool_manager_extents(manager_.get(), visit, &extents));
        std::map<uint32_t, const Pool *> numbered;
        for (const auto &[id, pool] : pools_.all()) numbered[pool->number] = pool.get();

        std::vector<Segment> segments;
        for (auto [key, address, end] : extents) {
            if (key.device != Manager::key(device_, 0).device) continue;
            auto first = blocks_.lower_bound(address);
            const Block *block = first != blocks_.end() && first->first < end ? &first->second : nullptr;
            // A pool that has no users left is known only to its blocks.
            const Pool *pool = block ? block->pool.get() : numbered[numbered.count(key.access) ? key.access : 0];
            segments.push_back(
                {address, end, pool->id, pool->has_pages, block && block->size <= LARGEST_SMALL, pool->is_asleep});
        }
        std::ranges::sort(segments, {}, &Segment::address);
        return segments;
    }

    // Traces the parts of `these` that are not in `those`.
    void trace_difference(const std::vector<Segment> &these, const std::vector<Segment> &those,
                          TraceEntry::Action of_pages, TraceEntry::Action of_region, const Stack &stack) {
        for (const Segment &segment : these) {
            auto other = std::ranges::upper_bound(those, segment.address, {}, &Segment::end);
            for (size_t start = segment.address; start < segment.end; start = (other++)->end) {
                size_t end = other == those.end() ? segment.end : std::min(other->address, segment.end);
                if (start < end)
                    trace(segment.has_pages ? of_pages : of_region, start, end - start, nullptr, segment.pool, stack);
                if (other == those.end()) break;
            }
        }
    }

    static void move_to(StatArray &array, Bytes values, size_t unit = 1) {
        for (int kind : {ALL, SMALL, LARGE}) {
            int64_t change = int64_t(values[kind] / unit) - array[kind].current;
            change > 0 ? array[kind].increase(change) : array[kind].decrease(-change);
        }
    }

    void count_reserved(const subpool_stats &now) {
        Bytes bytes{};
        std::map<PoolId, Bytes> by_pool;
        for (const Segment &segment : segments_) {
            if (segment.is_asleep) continue;
            for (int kind : {ALL, segment.is_small ? SMALL : LARGE}) {
                bytes[kind] += segment.end - segment.address,
                    by_pool[segment.pool][kind] += segment.end - segment.address;
            }
        }
        // The manager's counters also know what happened between two readings.
        if (manager_.has_one_device()) {
            bytes[ALL] = now.reserved, bytes[SMALL] = std::min(bytes[SMALL], now.reserved),
            bytes[LARGE] = now.reserved - bytes[SMALL];
            for (auto [stat, unit] : {std::pair(&stats.reserved_bytes[ALL], size_t(1)), {&stats.segment[ALL], PAGE}}) {
                int64_t released = (now.released - seen_.released) / unit;
                stat->current -= released, stat->freed += released;
                stat->peak = std::max<int64_t>(stat->peak, now.peak_reserved / unit);
            }
        }
        move_to(stats.reserved_bytes, bytes);
        move_to(stats.segment, bytes, PAGE);
        stats.num_device_alloc += now.provider_allocations - seen_.provider_allocations;
        stats.num_device_free += now.provider_frees - seen_.provider_frees;
#if TORCH_VERSION_MINOR >= 13
        by_pool.erase({0, 0});
        for (const auto &[id, array] : stats.reserved_bytes_by_private_pools) by_pool[id];
        for (const auto &[id, held] : by_pool) move_to(stats.reserved_bytes_by_private_pools[id], held);
#endif
    }

    const c10::DeviceIndex device_;
    Manager &manager_;
    const Pools &pools_;
    std::map<size_t, Block> blocks_;
    std::vector<Segment> segments_;
    subpool_stats seen_{};
};

}  // namespace subpool_torch
