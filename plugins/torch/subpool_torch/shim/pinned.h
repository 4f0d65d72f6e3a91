// PyTorch's allocator of pinned host memory.
//
// The CPU writes to a block as soon as it has it, so none is reused in stream order: a freed block waits here for the
// streams that have copied from or to it. Whatever needs more than that is left to PyTorch's own allocator.

#pragma once

#include <chrono>
#include <fstream>
#include <set>

#include <ATen/core/CachingHostAllocator.h>
#include <torch/headeronly/version.h>

#include "providers.h"
#include "recorded.h"

namespace subpool_torch {

// Whether a forked child has the mapping at `ptr`, as a loader's workers need for a dataset that is pinned.
inline bool is_inherited(const void *ptr) {
    std::ifstream mappings("/proc/self/smaps");
    bool is_it = false;
    for (std::string line; std::getline(mappings, line);) {
        if (size_t start, end; sscanf(line.c_str(), "%zx-%zx", &start, &end) == 2)
            is_it = reinterpret_cast<size_t>(ptr) - start < end - start;
        else if (is_it && line.starts_with("VmFlags:")) return line.find(" dc") == std::string::npos;
    }
    return true;
}

// Whether a program can do with `ours` what it can with memory from `cudaHostAlloc`.
inline bool is_as_good(void *ours, void *theirs) {
    cudaPointerAttributes attributes;
    void *on_device = nullptr;
    if (cudaPointerGetAttributes(&attributes, ours) || cudaHostGetDevicePointer(&on_device, ours, 0))
        return (void)cudaGetLastError(), false;
    return attributes.type == cudaMemoryTypeHost && on_device == ours && (is_inherited(ours) || !is_inherited(theirs));
}

class Pinned final : public at::HostAllocator {
public:
    // It is never destroyed, as tensors can outlive every destructor.
    static Pinned &instance() {
        static auto *const allocator = new Pinned;
        return *allocator;
    }

    // Takes the place of the allocator that PyTorch has, or gives it back.
    void install(bool is_wanted) { at::setHostAllocator(at::kCUDA, is_wanted ? this : replaced_); }

    at::DataPtr allocate(size_t size) override {
        // Private pools and the history are PyTorch's.
        bool is_ours = size && !routes_ && !thread_routes_ && !has_history_ && !is_forked;
        void *ptr = is_ours ? serve(size) : nullptr;
        if (!ptr) return replaced_->allocate(size);
        return {ptr, ptr, [](void *freed) { instance().free(freed); }, at::kCPU};
    }

    bool record_event(void *ptr, void *context, c10::Stream used_on) override {
        if (is_forked) return false;
        std::unique_lock lock(mutex_);
        Block *block = find(context);
        if (!block && !(block = find(ptr))) return lock.unlock(), replaced_->record_event(ptr, context, used_on);
        c10::cuda::CUDAStream stream(used_on);
        block->is_in_graph |= routes_ && is_capturing(stream);
        if (!std::ranges::count(block->users, stream)) block->users.push_back(stream);
        return true;
    }

    void empty_cache() override {
        if (is_forked) return;
        replaced_->empty_cache();
        std::unique_lock lock(mutex_);
        collect(false);
        if (routes_ || !pool_ || !std::exchange(has_cache_, false)) return;
        // PyTorch's `cudaFreeHost` waits too, for copies that nobody has recorded.
        for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); device++) {
            if (c10::cuda::hasPrimaryContext(device)) wait_for_device(device);
        }
        collect(true);
        Clock::time_point start = Clock::now();
        check(subpool_manager_trim(manager_.get(), 0));
        count_reserved(stats_.host_free_time, start);
    }

    at::HostStats get_stats() override {
        at::HostStats sum = replaced_->get_stats();
        if (is_forked) return sum;
        std::lock_guard lock(mutex_);
        for (auto count : COUNTS) {
            Stat &to = sum.*count, &ours = stats_.*count;
            to.current += ours.current, to.peak += ours.peak, to.allocated += ours.allocated, to.freed += ours.freed;
        }
        for (auto time : TIMES) {
            DurationStat &to = sum.*time, &ours = stats_.*time;
            if (!to.count || (ours.count && ours.min < to.min)) to.min = ours.min;
            to.total += ours.total, to.count += ours.count, to.max = std::max(to.max, ours.max);
        }
        sum.num_host_alloc = sum.allocations.allocated, sum.num_host_free = sum.allocations.freed;
        return sum;
    }

    void reset_accumulated_stats() override {
        replaced_->reset_accumulated_stats();
        each_stat([](auto &stat) { stat.reset_accumulated(); });
    }

    void reset_peak_stats() override {
        replaced_->reset_peak_stats();
        each_stat([](auto &stat) { stat.reset_peak(); });
    }

    void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
        replaced_->begin_allocate_to_pool(id, std::move(filter));
        std::lock_guard lock(mutex_);
        routes_++, graphs_.insert(id);
    }
    void end_allocate_to_pool(c10::MempoolId_t id) override { replaced_->end_allocate_to_pool(id), routes_--; }
    void release_pool(c10::MempoolId_t id) override {
        replaced_->release_pool(id);
        if (!is_forked) (void)(std::lock_guard(mutex_), graphs_.extract(id));
    }

    void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }

#if TORCH_VERSION_MINOR >= 14
    void record_history(bool is_on, c10::CachingDeviceAllocator::CreateContextFn gather, size_t most,
                        c10::CachingDeviceAllocator::RecordContext when, bool clears) override {
        replaced_->record_history(is_on, gather, most, when, clears), has_history_ = is_on;
    }
    bool is_history_enabled() const override { return replaced_->is_history_enabled(); }
    std::vector<at::HostSegmentInfo> get_segments() override { return replaced_->get_segments(); }
    std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override { return replaced_->get_traces(); }
    void record_external_register(void *ptr, size_t size) override { replaced_->record_external_register(ptr, size); }
    void record_external_unregister(void *ptr) override { replaced_->record_external_unregister(ptr); }
#endif
#if TORCH_VERSION_MINOR >= 16
    void create_pool(c10::MempoolId_t id) override { replaced_->create_pool(id); }
    int get_pool_use_count(c10::MempoolId_t id) override { return replaced_->get_pool_use_count(id); }
    bool retain_pool(c10::MempoolId_t id) override { return replaced_->retain_pool(id); }
    bool is_host_mem_pool(c10::MempoolId_t id) override { return replaced_->is_host_mem_pool(id); }
    void begin_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
        replaced_->begin_allocate_current_thread_to_pool(id), thread_routes_++;
    }
    void end_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
        replaced_->end_allocate_current_thread_to_pool(id), thread_routes_--;
    }
#endif

private:
    using Clock = std::chrono::steady_clock;
    using Stat = c10::CachingAllocator::Stat;
    using DurationStat = c10::CachingAllocator::DurationStat;

    static constexpr Stat at::HostStats::*COUNTS[] = {&at::HostStats::active_requests, &at::HostStats::active_bytes,
                                                      &at::HostStats::allocations, &at::HostStats::allocated_bytes};
    static constexpr DurationStat at::HostStats::*TIMES[] = {&at::HostStats::host_alloc_time,
                                                             &at::HostStats::host_free_time};

    struct Block {
        size_t size;
        c10::SmallVector<c10::cuda::CUDAStream, 1> users = {};
        // A graph copies from or to it.
        bool is_in_graph = false;
    };

    // Null if PyTorch's allocator is to serve the request, or to raise its error.
    void *serve(size_t size) {
        std::call_once(opened_, [this] { open(); });
        if (!pool_) return nullptr;
        // Direct I/O counts on the whole pages that PyTorch's rounding gives it.
        size_t align = size > 2048 ? 4096 : 512;
        void *ptr = nullptr;
        std::unique_lock lock(mutex_);
        collect(false);
        (void)subpool_pool_reuse(pool_.get(), size, align, nullptr, &ptr);
        if (!ptr) {
            // Pinning is slow, and other threads' frees need not wait for it.
            lock.unlock();
            Clock::time_point start = Clock::now();
            (void)subpool_pool_allocate(pool_.get(), size, align, nullptr, &ptr);
            lock.lock();
            count_reserved(stats_.host_alloc_time, start);
        }
        if (!ptr) return nullptr;
        blocks_.emplace(static_cast<char *>(ptr), Block{size});
        stats_.active_requests.increase(1), stats_.active_bytes.increase(size);
        return ptr;
    }

    // Takes the driver's pages if they will do, or else registered memory if that will.
    void open() {
        // This also makes a context, on the device that PyTorch would.
        at::DataPtr theirs = replaced_->allocate(1);
        c10::DeviceIndex device = c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
        c10::cuda::CUDAGuard guard(device);
        Relaxed relaxed;
        watch_forks();
        for (uint32_t flags : {0u, uint32_t(SUBPOOL_POOL_REGIONS)}) {
            subpool_manager_desc desc{};
            desc.struct_size = sizeof desc;
            desc.provider = Pages::of(device).provider();
            desc.mapping = [](void *, subpool_key key, subpool_pool_desc *pool) -> subpool_status {
                return pool->flags = key.access, SUBPOOL_OK;
            };
            desc.release_threshold = SIZE_MAX;
            auto manager = own(subpool_manager_destroy, subpool_manager_create, context_.get(), &desc);
            auto pool =
                own(subpool_pool_destroy, subpool_pool_get, manager.get(), subpool_key{SUBPOOL_MEMORY_HOST, flags, 0});
            void *ours;
            if (subpool_pool_allocate(pool.get(), 1, 512, nullptr, &ours) != SUBPOOL_OK) continue;
            bool will_do = is_as_good(ours, theirs.get());
            check(subpool_free(context_.get(), ours, nullptr));
            if (!will_do) continue;
            std::lock_guard lock(mutex_);
            manager_ = std::move(manager), pool_ = std::move(pool);
            return count_reserved(stats_.host_alloc_time, Clock::now());
        }
    }

    // The block that contains `ptr`, or null.
    Block *find(void *ptr) {
        auto after = blocks_.upper_bound(static_cast<char *>(ptr));
        if (after == blocks_.begin()) return nullptr;
        auto &[start, block] = *--after;
        return size_t(static_cast<char *>(ptr) - start) < block.size ? &block : nullptr;
    }

    void free(void *ptr) try {
        if (is_forked) return;
        std::lock_guard lock(mutex_);
        has_cache_ = true;
        free_after_users(ptr);
    } catch (const c10::Error &error) {
        // The caller is a destructor.
        TORCH_WARN("subpool: ", error.what_without_backtrace());
    }

    void free_after_users(void *ptr) {
        const Block &block = *find(ptr);
        if (block.users.empty()) put_back(ptr);
        else if (block.is_in_graph && !graphs_.empty()) in_graphs_.push_back(ptr);
        // An event that is recorded in a capture cannot be asked about.
        else if (routes_) after_capture_.push_back(ptr);
        else recorded_.add(ptr, {block.users.data(), block.users.size()});
    }

    // Takes back the blocks that their streams have finished with: all of them, if it `waits`.
    void collect(bool waits) {
        if (routes_) return;
        for (void *ptr : std::exchange(after_capture_, {})) free_after_users(ptr);
        if (graphs_.empty())
            for (void *ptr : std::exchange(in_graphs_, {})) free_after_users(ptr);
        recorded_.take_complete(waits, [&](void *ptr) { put_back(ptr); });
    }

    void put_back(void *ptr) {
        stats_.active_requests.decrease(1);
        stats_.active_bytes.decrease(blocks_.extract(static_cast<char *>(ptr)).mapped().size);
        has_cache_ = true;
        check(subpool_free(context_.get(), ptr, nullptr));
    }

    // Brings the counts of pinned memory up to date, after a call that began at `start`.
    void count_reserved(DurationStat &time, Clock::time_point start) {
        subpool_stats now{};
        now.struct_size = sizeof now;
        check(subpool_manager_stats(manager_.get(), &now));
        if (now.provider_allocations == seen_.provider_allocations && now.provider_frees == seen_.provider_frees)
            return;
        time.increase(std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start).count());
        stats_.allocated_bytes.decrease(std::min(now.released - seen_.released, seen_.reserved));
        stats_.allocated_bytes.increase(now.reserved - std::min<size_t>(stats_.allocated_bytes.current, now.reserved));
        stats_.allocations.increase(now.provider_allocations - seen_.provider_allocations);
        stats_.allocations.decrease(now.provider_frees - seen_.provider_frees);
        seen_ = now;
    }

    template <class Change>
    void each_stat(Change change) {
        if (is_forked) return;
        std::lock_guard lock(mutex_);
        for (auto count : COUNTS) change(stats_.*count);
        for (auto time : TIMES) change(stats_.*time);
    }

    at::HostAllocator *const replaced_ = at::getHostAllocator(at::kCUDA);
    // Not the devices', in which any block is taken for a device's.
    const std::shared_ptr<subpool_context> context_ = own(subpool_context_destroy, subpool_context_create, nullptr);
    std::once_flag opened_;
    // The captures under way, and this thread's routes to pools of the program's.
    std::atomic<int> routes_ = 0;
    static inline thread_local int thread_routes_ = 0;
    std::atomic<bool> has_history_ = false;

    // For the fields below. The two handles do not change once `open` has returned.
    std::mutex mutex_;
    std::shared_ptr<subpool_manager> manager_;
    std::shared_ptr<subpool_pool> pool_;
    std::map<char *, Block> blocks_;
    // The pool of each graph that has not ended.
    std::multiset<c10::MempoolId_t> graphs_;
    // Freed blocks that wait: for their streams, for the end of the captures, and for that of the graphs.
    Recorded recorded_;
    std::vector<void *> after_capture_, in_graphs_;
    // Whether a block has been freed since the cache was last emptied.
    bool has_cache_ = false;
    at::HostStats stats_;
    subpool_stats seen_{};
};

}  // namespace subpool_torch
