// A device's blocks and memory, as PyTorch's statistics and snapshots describe them.

#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/headeronly/version.h>

#include "history.h"

namespace subpool_torch {

// PyTorch counts blocks up to this size as small.
constexpr size_t LARGEST_SMALL = 1 << 20;

struct Block {
    size_t requested;
    // The request, rounded as PyTorch rounds it.
    size_t size;
    std::shared_ptr<Part> part;
    Stack stack;
    // The streams of `record_stream`, and whether there was also one that was being captured.
    c10::SmallVector<c10::cuda::CUDAStream, 1> users = {};
    bool has_captured_user = false;
    // Its tensor has gone, and it waits for those.
    bool is_freed = false;
    std::shared_ptr<subpool_export> exported = nullptr;
};

// What a provider has given a part: memory, or addresses for pages.
struct Region {
    size_t end;
    std::shared_ptr<Part> part;
    // NCCL registers segments in this order, which must be the same on all ranks.
    int32_t number;
    // Counted only where a private pool grows by regions.
    size_t blocks = 0;
};

// A run of addresses with memory behind it.
struct Segment {
    size_t address, end;
    PoolId pool;
    cudaStream_t stream;
    int32_t number;
    bool is_expandable, is_small, is_asleep;
};

class Books {
public:
    Books(c10::DeviceIndex device, Manager &manager) : device_(device), manager_(manager) { stats.max_split_size = -1; }

    DeviceStats stats;
    History history;

    // By address.
    using Blocks = ska::flat_hash_map<size_t, Block>;
    // It holds until the next block is added or removed.
    using Entry = Blocks::value_type *;

    const Blocks &blocks() const { return blocks_; }

    // The block that starts at `ptr`, or null.
    Entry at(const void *ptr) {
        auto found = blocks_.find(reinterpret_cast<size_t>(ptr));
        return found == blocks_.end() ? nullptr : &*found;
    }

    // The block that contains `ptr`, or null.
    Entry find(const void *ptr) {
        if (Entry found = at(ptr)) return found;
        std::optional<subpool_info> info = look_up(ptr);
        return info ? at(info->base) : nullptr;
    }

    void add(void *ptr, Block block, const Stack &stack) {
        count_allocated<&Stat::increase>(block), count_active<&Stat::increase>(block);
        count_in_part(reinterpret_cast<size_t>(ptr), *block.part, 1);
        auto &[address, added] = *blocks_.emplace(reinterpret_cast<size_t>(ptr), std::move(block)).first;
        trace(TraceEntry::ALLOC, address, added, stack);
    }

    // Notes that a block's tensor has gone. It stays active until it is removed.
    void mark_freed(Entry entry, const Stack &stack) {
        auto &[address, block] = *entry;
        TORCH_CHECK(!std::exchange(block.is_freed, true),
                    "invalid device pointer: ", reinterpret_cast<void *>(address));
        count_allocated<&Stat::decrease>(block);
        trace(TraceEntry::FREE_REQUESTED, address, block, stack);
    }

    // Returns the block's part.
    std::shared_ptr<Part> remove(Entry entry, const Stack &stack) {
        auto &[address, block] = *entry;
        count_active<&Stat::decrease>(block);
        count_in_part(address, *block.part, -1);
        trace(TraceEntry::FREE_COMPLETED, address, block, stack);
        std::shared_ptr<Part> part = std::move(block.part);
        blocks_.erase(size_t(address));
        return part;
    }

    // Takes note of a growable block's bytes. It is in no snapshot but as segments.
    void count_committed(size_t before, size_t now) {
        for (StatArray *array : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
            for (int kind : {ALL, LARGE})
                now > before ? (*array)[kind].increase(now - before) : (*array)[kind].decrease(before - now);
        }
        follow_segments(nullptr);
    }

    // Takes note of what `part` has grown by, for the block at `ptr`.
    void add_growth(void *ptr, const std::shared_ptr<Part> &part, const Stack &stack) {
        subpool_info info = look_up(ptr).value();
        size_t start = reinterpret_cast<size_t>(info.region), end = start + info.region_size;
        const Region *known = region_at(start);
        if (!known || known->part != part || known->end != end) {
            // What it overlaps has gone since.
            auto first = regions_.lower_bound(start);
            regions_.erase(known && !regions_.count(start) ? std::prev(first) : first, regions_.lower_bound(end));
            regions_[start] = {end, part, next_number_++};
            trace_region(TraceEntry::SEGMENT_ALLOC, start, stack);
        }
        follow_segments(stack);
    }

    // Says that the region at `start` is about to be freed, unless that has been said.
    void end_region(size_t start, const Stack &stack) {
        if (!regions_.count(start)) return;
        trace_region(TraceEntry::SEGMENT_FREE, start, stack);
        regions_.erase(start);
    }

    // Traces the regions of `part`, whose pages are about to go, or are new.
    void trace_regions(TraceEntry::Action action, const Part &part) {
        for (const auto &[start, region] : regions_) {
            if (region.part.get() == &part) trace_region(action, start, nullptr);
        }
    }

    // The start and size of each region of `part` that has no block. It is one whose regions count those.
    std::vector<std::pair<size_t, size_t>> empty_regions(const Part &part) const {
        std::vector<std::pair<size_t, size_t>> empty;
        for (const auto &[start, region] : regions_) {
            if (region.part.get() == &part && !region.blocks) empty.emplace_back(start, region.end - start);
        }
        return empty;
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
        trace_difference(segments_, segments, TraceEntry::SEGMENT_UNMAP, stack);
        trace_difference(segments, segments_, TraceEntry::SEGMENT_MAP, stack);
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

    // The segments of the pool `only`, or all if that is the default one, with their blocks.
    std::vector<SegmentInfo> describe(PoolId only) {
        InOrder in_order;
        for (const auto &[address, block] : blocks_) in_order[address] = &block;
        std::vector<SegmentInfo> described;
        for (const Segment &segment : refresh()) {
            if (only == DEFAULT_POOL || only == segment.pool) described.push_back(describe(segment, in_order));
        }
        return described;
    }

private:
    using InOrder = std::map<size_t, const Block *>;

    SegmentInfo describe(const Segment &segment, const InOrder &blocks) const {
        SegmentInfo info;
        info.device = device_, info.address = segment.address, info.total_size = segment.end - segment.address;
        info.is_large = !segment.is_small, info.is_expandable = segment.is_expandable, info.stream = segment.stream;
        info.owner_private_pool_id = segment.pool, info.registration_counter = segment.number;
        size_t next = segment.address;
        auto idle_until = [&](size_t address) {
            if (address > next) info.blocks.emplace_back().size = address - next;
        };
        for (const auto &[address, block] :
             std::ranges::subrange(blocks.lower_bound(next), blocks.lower_bound(segment.end))) {
            idle_until(address);
            BlockInfo &live = info.blocks.emplace_back();
            live.size = block->size, live.requested_size = block->requested, live.context_when_allocated = block->stack;
            live.allocated = !block->is_freed, live.active = true;
            info.requested_size += block->requested, info.active_size += block->size;
            info.allocated_size += block->is_freed ? 0 : block->size;
            next = address + block->size;
        }
        idle_until(segment.end);
        return info;
    }

    // The entries of a `StatArray`.
    enum { ALL, SMALL, LARGE };
    using Bytes = std::array<size_t, 3>;

    static std::array<int, 2> kinds_of(const Block &block) {
        return {ALL, block.size <= LARGEST_SMALL ? SMALL : LARGE};
    }

    void count_in_part(size_t address, Part &part, int change) {
        part.blocks += change;
        if (part.pool != DEFAULT_POOL && part.memory != Memory::PAGES)
            std::prev(regions_.upper_bound(address))->second.blocks += change;
    }

    template <void (Stat::*change)(size_t)>
    void count_allocated(const Block &block) {
        for (int kind : kinds_of(block))
            (stats.allocation[kind].*change)(1), (stats.allocated_bytes[kind].*change)(block.size);
    }

    template <void (Stat::*change)(size_t)>
    void count_active(const Block &block) {
        for (int kind : kinds_of(block)) {
            (stats.active[kind].*change)(1), (stats.active_bytes[kind].*change)(block.size);
            (stats.requested_bytes[kind].*change)(block.requested);
        }
    }

    void trace(TraceEntry::Action action, size_t address, const Block &block, const Stack &stack) {
        if (history.is_followed()) trace(action, address, block.requested, block.part->stream, block.part->pool, stack);
    }

    void trace_region(TraceEntry::Action action, size_t start, const Stack &stack) {
        const auto &[end, part, number, blocks] = regions_.at(start);
        if (part->memory != Memory::PAGES) trace(action, start, end - start, part->stream, part->pool, stack);
    }

    const Region *region_at(size_t address) const {
        auto after = regions_.upper_bound(address);
        return after != regions_.begin() && address < (--after)->second.end ? &after->second : nullptr;
    }

    std::vector<Segment> read_segments() const {
        std::vector<std::tuple<subpool_key, size_t, size_t>> extents;
        auto visit = [](void *user, subpool_key key, size_t address, size_t size) {
            static_cast<decltype(extents) *>(user)->emplace_back(key, address, address + size);
        };
        check(subpool_manager_extents(manager_.get(), visit, &extents));

        std::vector<Segment> segments;
        for (auto [key, address, end] : extents) {
            if (Manager::device_of(key) != device_) continue;
            Segment segment{address, end, {0, 0}, nullptr, 0, true, false, false};
            // A growth that fails can leave pages in a region that has never had a block.
            if (const Region *region = region_at(address)) {
                const Part &part = *region->part;
                segment.pool = part.pool, segment.stream = part.stream, segment.number = region->number;
                segment.is_expandable = part.memory == Memory::PAGES, segment.is_asleep = part.is_asleep;
            }
            segments.push_back(segment);
        }
        std::ranges::sort(segments, {}, &Segment::address);
        std::vector<size_t> first_blocks(segments.size(), SIZE_MAX);
        for (const auto &[address, block] : blocks_) {
            size_t index = std::ranges::upper_bound(segments, address, {}, &Segment::end) - segments.begin();
            if (index < segments.size() && address < first_blocks[index])
                first_blocks[index] = address, segments[index].is_small = block.size <= LARGEST_SMALL;
        }
        return segments;
    }

    // Traces the pages of `these` that are not in `those`.
    void trace_difference(const std::vector<Segment> &these, const std::vector<Segment> &those,
                          TraceEntry::Action action, const Stack &stack) {
        for (const Segment &segment : these) {
            if (!segment.is_expandable) continue;
            auto other = std::ranges::upper_bound(those, segment.address, {}, &Segment::end);
            for (size_t start = segment.address; start < segment.end; start = (other++)->end) {
                size_t end = other == those.end() ? segment.end : std::min(other->address, segment.end);
                if (start < end) trace(action, start, end - start, segment.stream, segment.pool, stack);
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
    Blocks blocks_;
    // By address. Addresses for pages stay here after they have gone, until they are another's.
    std::map<size_t, Region> regions_;
    int32_t next_number_ = 0;
    std::vector<Segment> segments_;
    subpool_stats seen_{};
};

}  // namespace subpool_torch
