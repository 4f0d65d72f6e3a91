// Allocating and freeing on one device.

#pragma once

#include "books.h"
#include "recorded.h"

namespace subpool_torch {

using namespace c10::cuda::CUDACachingAllocator;

// What PyTorch aligns every block to, and rounds its size to.
constexpr size_t ALIGN = 512;

struct Request {
    size_t size;
    cudaStream_t stream;
    Stack stack;
    // Whether the trace gets the stack, as well as the block.
    bool traces_stack;
};

// Whoever uses one holds its manager's mutex.
class Device {
public:
    Device(c10::DeviceIndex index, std::shared_ptr<Manager> manager)
        : index(index),
          manager(manager),
          fences(index),
          books(index, *manager),
          pools(index, *manager, fences, [this](void *region) { return before_free(region); }) {
        set_fraction(CUDAAllocatorConfig::per_process_memory_fraction());
    }

    const c10::DeviceIndex index;
    const std::shared_ptr<Manager> manager;
    Fences fences;
    Books books;
    Pools pools;

    double fraction() const { return fraction_; }

    void set_fraction(double fraction) {
        TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction, ". Please set within [0, 1].");
        manager->set_share(index, fraction < 1 ? size_t(fraction * memory_info().second) : SIZE_MAX);
        fraction_ = fraction;
    }

    // The device's free bytes, and all of them.
    std::pair<size_t, size_t> memory_info() const {
        c10::cuda::CUDAGuard guard(index);
        std::pair<size_t, size_t> info;
        C10_CUDA_CHECK(cudaMemGetInfo(&info.first, &info.second));
        return info;
    }

    // Null if the pool would have to grow.
    void *reuse(const Request &request) {
        collect_recorded(false);
        return place(pools.for_stream(request.stream), request, false);
    }

    // Null if memory is short, and `subpool_last_error` then says why.
    void *allocate(const Request &request) { return place(pools.for_stream(request.stream), request, true); }

    // Takes a free block of a `MemPool` that has `use_on_oom`, if there is one.
    void *borrow(const Request &request) {
        if (pools.for_stream(request.stream).id != DEFAULT_POOL) return nullptr;
        for (auto &[id, pool] : pools.all()) {
            if (!pool.lends_on_shortage || pool.is_asleep) continue;
            if (void *ptr = place(pool, request, false)) return ptr;
        }
        return nullptr;
    }

    void record_stream(void *ptr, c10::cuda::CUDAStream stream) {
        auto *found = books.find(ptr);
        if (!found) return;
        Block &block = found->second;
        bool is_own = stream.stream() == block.part->stream && stream.device_index() == index;
        if (is_own || std::ranges::count(block.users, stream)) return;
        // Such work is the graph's, and is joined to its other streams by the end of the capture.
        if (pools.is_routing() && is_capturing(stream)) block.has_captured_user = true;
        else block.users.push_back(stream);
    }

    // Returns whether a block of this device starts at `ptr`. It makes no call to CUDA, unless the block has had
    // `record_stream`.
    bool free(void *ptr, const Stack &stack) {
        Books::Entry entry = books.at(ptr);
        if (!entry) return false;
        books.mark_freed(entry, stack);
        Block &block = entry->second;
        block.exported.reset();
        note_cache();
        report(ptr, -int64_t(block.size));
        try {
            if (must_wait_for_capture(block)) after_capture_.push_back(ptr);
            else free_after_users(entry, stack);
        } catch (const c10::Error &error) {
            // The caller is a destructor.
            TORCH_WARN("subpool: ", error.what_without_backtrace());
        }
        return true;
    }

    // Whether `empty_cache` might release something. PyTorch's does nothing while allocations go to a private pool.
    bool may_have_cache() { return has_cache_ && !pools.is_routing(); }

    void note_cache() { has_cache_ = true; }

    // Whether a block has been allocated or freed since this was last asked.
    bool has_been_used() {
        const Stat &blocks = books.stats.allocation[0];
        return std::exchange(calls_seen_, blocks.allocated + blocks.freed) != blocks.allocated + blocks.freed;
    }

    void close_later(std::shared_ptr<subpool_import> imported) { closing_.push_back(std::move(imported)); }

    // The blocks of a private pool whose tensors exist.
    std::map<size_t, const Block *> blocks_in(PoolId id) const {
        std::map<size_t, const Block *> found;
        for (const auto &[address, block] : books.blocks()) {
            if (block.part->pool == id && !block.is_freed) found[address] = &block;
        }
        return found;
    }

    // Frees the blocks that other streams have finished with: all of them, if it `waits`.
    void collect_recorded(bool waits) {
        if (!after_capture_.empty() && !pools.is_routing()) {
            for (void *ptr : std::exchange(after_capture_, {})) free_after_users(books.at(ptr), nullptr);
        }
        recorded_.take_complete(waits, [&](void *ptr) { put_back(books.at(ptr), nullptr); });
    }

private:
    friend class Idle;

    void *place(Pool &pool, const Request &request, bool may_grow) {
        TORCH_CHECK(!pool.is_asleep, "subpool: the pool is asleep; wake it first");
        std::shared_ptr<Part> part = pools.part(pool, request.stream, may_grow);
        if (!part) return nullptr;
        size_t size = pool.never_splits ? whole_segment(*part, request.size) : round_up(request.size, ALIGN);
        void *ptr = nullptr;
        subpool_status status = (may_grow ? subpool_pool_allocate : subpool_pool_reuse)(
            part->handle.get(), pool.never_splits ? size : request.size, ALIGN, part->order.get(), &ptr);
        if (!is_shortage(status)) check(status);
        if (!ptr) return nullptr;
        Stack traced = request.traces_stack ? request.stack : nullptr;
        if (may_grow) books.add_growth(ptr, part, traced);
        books.add(ptr, {request.size, size, std::move(part), request.stack}, traced);
        report(ptr, size);
        return ptr;
    }

    static size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

    // The size of the smallest empty segment that would do, or else of a new one. Symmetric memory has one signal pad
    // for each segment, so no two blocks may share one.
    size_t whole_segment(const Part &part, size_t requested) const {
        size_t least = round_up(requested, PAGE), best = SIZE_MAX;
        for (auto [start, size] : books.empty_regions(part)) best = size >= least ? std::min(best, size) : best;
        return best == SIZE_MAX || requested <= LARGEST_SMALL ? least : best;
    }

    // An event that is recorded in a capture cannot be asked about.
    bool must_wait_for_capture(const Block &block) {
        if ((block.users.empty() && !block.has_captured_user) || !pools.is_routing()) return false;
        return block.has_captured_user || pools.is_capturing() || std::ranges::any_of(block.users, is_capturing);
    }

    void free_after_users(Books::Entry entry, const Stack &stack) {
        const auto &users = entry->second.users;
        if (users.empty()) put_back(entry, stack);
        else recorded_.add(reinterpret_cast<void *>(entry->first), {users.data(), users.size()});
    }

    // Gives a block back to its own stream.
    void put_back(Books::Entry entry, const Stack &stack) {
        void *ptr = reinterpret_cast<void *>(entry->first);
        std::shared_ptr<Part> part = books.remove(entry, stack);
        // In a pool that has been released, the library would give the memory back at once.
        if (!part->handle) in_released_pools_.emplace_back(ptr, std::move(part));
        else check(subpool_free(context(), ptr, part->order.get()));
    }

    // Freeing a plain region waits for the device, and may ruin a capture.
    bool before_free(void *region) {
        if (fences.is_idle) books.end_region(reinterpret_cast<size_t>(region), nullptr);
        return fences.is_idle;
    }

    // Tells the profiler.
    void report(void *ptr, int64_t change) {
        if (!c10::memoryProfilingEnabled()) return;
        books.refresh();
        c10::reportMemoryUsageToProfiler(ptr, change, books.stats.allocated_bytes[0].current,
                                         books.stats.reserved_bytes[0].current, {c10::kCUDA, index});
    }

    double fraction_ = 1;
    // Whether a block has been freed since the cache was last emptied.
    bool has_cache_ = false;
    int64_t calls_seen_ = 0;
    Recorded recorded_;
    // Freed blocks whose events cannot be recorded yet.
    std::vector<void *> after_capture_;

    // These two wait for the device.
    std::vector<std::pair<void *, std::shared_ptr<Part>>> in_released_pools_;
    std::vector<std::shared_ptr<subpool_import>> closing_;
};

}  // namespace subpool_torch
