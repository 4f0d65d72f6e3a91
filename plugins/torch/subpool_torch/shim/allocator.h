// PyTorch's allocator interface, over the devices.

#pragma once

#include <list>

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/env.h>

#include "checkpoint.h"
#include "growable.h"
#include "idle.h"
#include "sharing.h"

namespace subpool_torch {

// A device with its mutex held.
class Locked {
public:
    explicit Locked(Device &device) : device_(device), lock_(device.manager->mutex) {}
    Device *operator->() const { return &device_; }
    Device &operator*() const { return device_; }

private:
    Device &device_;
    std::unique_lock<std::recursive_mutex> lock_;
};

class Allocator final : public CUDAAllocator {
public:
    // It is never destroyed, as tensors can outlive every destructor.
    static Allocator &instance() {
        static auto *const allocator = new Allocator;
        return *allocator;
    }

    // Takes the place of the allocator that PyTorch has.
    void install(const Options &options) {
        TORCH_CHECK(!get()->initialized(), "subpool: CUDA is already in use; call enable() before any CUDA tensor");
        shared_ = options.max_size || options.log ? std::make_shared<Manager>(options) : nullptr;
        options_ = options, options_.log = nullptr;
        if (get() != this) replaced_ = get();
        allocator = this;
        c10::SetAllocator(c10::kCUDA, this);
    }

    // The manager of all devices, if they share one.
    Manager *shared() const { return shared_.get(); }

    Locked at(c10::DeviceIndex index) {
        check_index(index);
        if (!devices_[index]) {
            std::lock_guard lock(mutex_);
            if (!devices_[index]) {
                watch_forks();
                auto manager = shared_ ? shared_ : std::make_shared<Manager>(options_);
                std::lock_guard alone(manager->mutex);
                auto device = std::make_unique<Device>(index, manager);
                device->books.history = settings_;
                sole_ = sole_ == NONE ? index : SEVERAL;
                devices_[index] = device.release();
            }
        }
        return Locked(*devices_[index]);
    }

    // Locks the devices that have been used and are `wanted`, and waits for those that are not capturing.
    template <class Wanted>
    std::list<Idle> wait_for(Wanted wanted, const Stack &called_by = nullptr) {
        std::list<Idle> idle;
        each_used([&](const Locked &device) {
            if (wanted(*device) && !device->pools.is_capturing()) idle.emplace_back(*device, called_by);
        });
        return idle;
    }

    // Calls `visit` with each device that has been used. Asking about any other makes no context on it.
    template <class Visit>
    void each_used(Visit visit) {
        for (c10::DeviceIndex index = 0; index < count_; index++) if_used(index, visit);
    }

    std::string name() override { return "subpool"; }
    void init(int count) override { count_ = std::min(count, C10_COMPILE_TIME_MAX_GPUS); }
    bool initialized() override { return count_ > 0; }

    // Allocating and freeing

    c10::DataPtr allocate(size_t size) override {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        return owner_of(size ? allocate_on(size, stream.device_index(), stream) : nullptr, stream.device_index());
    }

    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return size ? allocate_on(size, c10::cuda::current_device(), stream) : nullptr;
    }

    void raw_delete(void *ptr) override {
        if (!ptr || is_forked) return;
        if (const auto *python = c10::impl::GPUTrace::get_trace())
            (*python)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        Stack freed_by = stack(RecordContext::ALL);
        if (auto device = likely_device_of(ptr); device && at(*device)->free(ptr, freed_by)) return;
        std::unique_lock lock(mutex_);
        TORCH_CHECK(uncached_.erase(ptr), "invalid device pointer: ", ptr);
        C10_CUDA_CHECK_WARN(cudaFree(ptr));
    }

    c10::DeleterFnPtr raw_deleter() const override {
        return [](void *ptr) { instance().raw_delete(ptr); };
    }

    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        // A tensor may wrap memory from elsewhere, which is not ours to guard.
        if (auto index = likely_device_of(data.get())) at(*index)->record_stream(data.get(), stream);
    }

    // With a `pool`, only that goes, if it has no users.
    void emptyCache(PoolId pool) override {
        if (is_forked) return;
        Stack called_by = stack(RecordContext::ALL);
        auto wanted = [&](Device &device) {
            return device.pools.has_dead(pool) || (pool == DEFAULT_POOL && device.may_have_cache());
        };
        for (Idle &idle : wait_for(wanted, called_by)) {
            idle.release_dead_pools(pool);
            if (pool == DEFAULT_POOL) idle.empty_cache();
        }
    }

    // Empties the cache of each device on which nothing has been allocated or freed since the last such call.
    void release_if_idle() {
        if (!initialized()) return;
        auto wanted = [](Device &device) {
            // A graph may have a freed address in it.
            return !device.has_been_used() && !device.pools.has_graphs() &&
                   (device.may_have_cache() || device.pools.has_dead(DEFAULT_POOL));
        };
        for (Idle &idle : wait_for(wanted)) idle.release_dead_pools(DEFAULT_POOL), idle.empty_cache();
    }

    void enable(bool is_caching) override { is_caching_ = is_caching; }
    bool isEnabled() const override { return is_caching_; }

    void commit(Growable &block, size_t offset, size_t size) {
        Request request{size, block.stream, nullptr, false};
        recover(block.index, request, [&](Device &device) { return block.commit(device, offset, size); });
    }

    // Limits and statistics

    double getMemoryFraction(c10::DeviceIndex device) override { return at(device)->fraction(); }
    void setMemoryFraction(double fraction, c10::DeviceIndex device) override { at(device)->set_fraction(fraction); }

    void cacheInfo(c10::DeviceIndex index, size_t *largest) override {
        Locked device = at(index);
        subpool_stats stats = device->manager->stats();
        size_t free = device->memory_info().first;
        size_t limit = std::min(device->manager->limit(), stats.reserved + free - std::min(free, options_.headroom));
        *largest = std::max(*largest, limit - std::min(limit, stats.used));
    }

    DeviceStats getDeviceStats(c10::DeviceIndex index) override {
        DeviceStats stats;
        if_used(index, [&](const Locked &device) { device->books.refresh(), stats = device->books.stats; });
        return stats;
    }

    void resetAccumulatedStats(c10::DeviceIndex index) override {
        if_used(index, [](const Locked &device) {
            device->books.reset(&Stat::reset_accumulated);
            DeviceStats &stats = device->books.stats;
            stats.num_alloc_retries = stats.num_ooms = stats.num_sync_all_streams = stats.num_device_alloc =
                stats.num_device_free = 0;
        });
    }

    void resetPeakStats(c10::DeviceIndex index) override {
        if_used(index, [](const Locked &device) {
            device->books.reset(&Stat::reset_peak);
            check(subpool_manager_reset_peaks(device->manager->get()));
        });
    }

    std::vector<StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex index) override {
        std::vector<StreamSegmentSize> sizes;
        if_used(index, [&](const Locked &device) {
            for (const Segment &segment : device->books.refresh()) {
                if (segment.is_expandable)
                    sizes.emplace_back(segment.stream, segment.is_small, segment.end - segment.address);
            }
        });
        return sizes;
    }

    void *getBaseAllocation(void *ptr, size_t *size) override {
        Locked device = holder_of(ptr);
        const Segment &segment =
            *std::ranges::upper_bound(device->books.refresh(), reinterpret_cast<size_t>(ptr), {}, &Segment::end);
        if (size) *size = segment.end - segment.address;
        return reinterpret_cast<void *>(segment.address);
    }

    // Private pools

    void beginAllocateToPool(c10::DeviceIndex device, PoolId id, std::function<bool(cudaStream_t)> filter) override {
        at(device)->pools.begin(id, std::move(filter));
    }
    void endAllocateToPool(c10::DeviceIndex device, PoolId id) override { at(device)->pools.end(id); }
    void createOrIncrefPool(c10::DeviceIndex device, PoolId id, Source source) override {
        at(device)->pools.retain(id, std::move(source));
    }
    void releasePool(c10::DeviceIndex device, PoolId id) override { at(device)->pools.release(id); }
    int getPoolUseCount(c10::DeviceIndex device, PoolId id) override { return at(device)->pools.get(id).users; }
    void setUseOnOOM(c10::DeviceIndex device, PoolId id, bool lends) override {
        at(device)->pools.get(id).lends_on_shortage = lends;
    }
    void setNoSplit(c10::DeviceIndex device, PoolId id) override { at(device)->pools.get(id).never_splits = true; }

    bool checkPoolLiveAllocations(c10::DeviceIndex device, PoolId id,
                                  const std::unordered_set<void *> &expected) override {
        auto live = at(device)->blocks_in(id);
        return live.size() == expected.size() &&
               std::ranges::all_of(expected, [&](void *ptr) { return live.count(reinterpret_cast<size_t>(ptr)); });
    }

    std::shared_ptr<AllocatorState> getCheckpointState(c10::DeviceIndex device, PoolId id) override {
        return std::make_shared<Checkpoint>(*at(device), id);
    }

    CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
        auto saved = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(saved, "subpool: the checkpoint is another allocator's");
        Stack called_by = stack(RecordContext::STATE);
        return saved->restore(*at(device), called_by, raw_deleter());
    }

    // Other processes and other devices

    ShareableHandle shareIpcHandle(void *ptr) override {
        Locked device = holder_of(ptr);
        auto &[address, block] = *device->books.find(ptr);
        bool is_plain = block.part->memory == Memory::PLAIN_REGIONS;
        char *base =
            is_plain ? static_cast<char *>(getBaseAllocation(ptr, nullptr)) : reinterpret_cast<char *>(address);
        return {static_cast<char *>(ptr) - base, is_plain ? native_handle_of(base) : our_handle_of(base, block)};
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        if (!handle.starts_with(OUR_HANDLE)) return replaced().getIpcDevPtr(std::move(handle));
        c10::DeviceIndex index = c10::cuda::current_device();
        auto pool = at(index)->pools.common();
        auto [imported, ptr] = open_handle(handle, pool.get());
        return {ptr,
                [this, index, imported = std::move(imported)](void *) mutable { close(index, std::move(imported)); }};
    }

    void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex accessed) override {
        replaced().enablePeerAccess(device, accessed);
        Pages::of(accessed).let_in(device);
    }

    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool are_peers) override {
        if (are_peers || to_device == from_device)
            return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
    }

    // History

    bool isHistoryEnabled() override {
        std::lock_guard lock(mutex_);
        return bool(settings_.recording);
    }

    void recordHistory(bool is_on, CreateContextFn gather, size_t most, RecordContext when, bool clears,
                       const std::vector<std::string> &skipped) override {
        std::optional<Recording> recording;
        if (is_on) recording = {std::max<size_t>(most, 1), {}};
        if (is_on)
            for (const std::string &action : skipped) recording->skipped.insert(parseTraceEntryAction(action));
        gather_ = is_on ? gather : nullptr, when_ = when;
        change_history([&](History &history) {
            history.recording = recording;
            if (clears || !is_on) history.entries.clear();
        });
        std::lock_guard lock(mutex_);
        if (clears || !is_on) annotations_.clear();
    }

    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        change_history([&](History &history) { history.trackers.push_back(tracker); });
    }

    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &values) override {
        std::lock_guard lock(mutex_);
        if (!settings_.recording) return;
        AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
        for (const auto &[name, value] : values) entry.recordUserMetadata(name, value);
        push_bounded(annotations_, std::move(entry), settings_.recording->most_entries);
    }

    void pushCompileContext(std::string &name) override { compile_contexts.push_back(name); }
    void popCompileContext() override {
        if (!compile_contexts.empty()) compile_contexts.pop_back();
    }
    void setUserMetadata(const std::string &text) override { user_metadata = text; }
    std::string getUserMetadata() override { return user_metadata; }

    SnapshotInfo snapshot(PoolId only, bool has_traces) override {
        SnapshotInfo info{};
        info.config_metadata.expandable_segments = is_expandable(), info.config_metadata.max_split_size = SIZE_MAX;
        info.config_metadata.last_allocator_settings = c10::CachingAllocator::getAllocatorSettings();
        info.device_traces.resize(count_);
        each_used([&](const Locked &device) {
            Books &books = device->books;
            std::ranges::move(books.describe(only), std::back_inserter(info.segments));
            books.trace(TraceEntry::SNAPSHOT, 0, books.stats.active_bytes[0].current, nullptr, only, nullptr);
            if (has_traces)
                info.device_traces[device->index].assign(books.history.entries.begin(), books.history.entries.end());
        });
        if (!has_traces) return info;
        std::lock_guard lock(mutex_);
        info.external_annotations.assign(annotations_.begin(), annotations_.end());
        auto date = [nanoseconds = clock_.makeConverter()](auto &entries) {
            for (auto &entry : entries) entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
        };
        std::ranges::for_each(info.device_traces, date), date(info.external_annotations);
        return info;
    }

#if TORCH_VERSION_MINOR >= 12
    // No request is turned away before it has been tried.
    void attachOomRejectionObserver(OomRejectionObserver) override {}

    Stack getContextForPointer(const void *ptr) override {
        auto index = device_of(ptr);
        if (!index) return nullptr;
        Locked device = at(*index);
        auto *found = device->books.find(ptr);
        return found ? found->second.stack : nullptr;
    }
#endif
#if TORCH_VERSION_MINOR >= 14
    bool supportsUserMetadata() override { return true; }

    void annotateMemory(const void *ptr, const std::string &note) override {
        Stack called_by = stack(RecordContext::ALLOC);
        Locked device = holder_of(ptr);
        const auto &[address, block] = *device->books.find(ptr);
        device->books.trace(TraceEntry::ANNOTATE, address, block.requested, block.part->stream, block.part->pool,
                            called_by, note);
    }
#endif

private:
    void check_index(c10::DeviceIndex index) const {
        TORCH_CHECK(0 <= index && index < count_, "Invalid device argument ", int(index), ": did you call init?");
    }

    template <class Visit>
    void if_used(c10::DeviceIndex index, Visit visit) {
        check_index(index);
        if (Device *device = devices_[index]) visit(Locked(*device));
    }

    static std::optional<c10::DeviceIndex> device_of(const void *ptr) {
        std::optional<subpool_info> info = look_up(ptr);
        if (!info || info->is_imported) return {};
        return Manager::device_of(info->key);
    }

    // The only device that can have `ptr`. Most processes use one, and need not ask.
    std::optional<c10::DeviceIndex> likely_device_of(const void *ptr) const {
        c10::DeviceIndex sole = sole_;
        return sole >= 0 ? sole : device_of(ptr);
    }

    // The device whose books have a block that contains `ptr`.
    Locked holder_of(const void *ptr) {
        auto index = device_of(ptr);
        TORCH_CHECK(index && at(*index)->books.find(ptr), "invalid device pointer: ", ptr);
        return at(*index);
    }

    c10::DataPtr owner_of(void *ptr, c10::DeviceIndex device) const {
        return {ptr, ptr, raw_deleter(), {c10::kCUDA, device}};
    }

    // The caller's stack, if the history wants that much. It takes Python's lock, so no other may be held.
    Stack stack(RecordContext detail) const {
        CreateContextFn gather = gather_;
        return gather && when_.load() >= detail ? gather() : nullptr;
    }

    template <class Change>
    void change_history(Change change) {
        std::unique_lock lock(mutex_);
        change(settings_);
        lock.unlock();
        each_used([&](const Locked &device) { device->books.refresh(), change(device->books.history); });
    }

    // PyTorch's own allocator, which opens its own handles, and lets peers into plain memory.
    CUDAAllocator &replaced() {
        std::lock_guard lock(mutex_);
        if (!replaced_->initialized()) replaced_->init(count_);
        return *replaced_;
    }

    // Closes another process's block. Programs drop such a tensor while their kernels still read it.
    void close(c10::DeviceIndex index, std::shared_ptr<subpool_import> imported) try {
        // A forked child's socket is its parent's.
        if (is_forked) return void(new auto(std::move(imported)));
        if (Locked device = at(index); device->pools.is_capturing()) return device->close_later(std::move(imported));
        wait_for_device(index);
    } catch (const c10::Error &error) {
        TORCH_WARN("subpool: ", error.what_without_backtrace());
    }

    void *allocate_on(size_t size, c10::DeviceIndex index, cudaStream_t stream) {
        TORCH_CHECK_WITH(OutOfMemoryError, size < size_t(1) << 60,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        Request request{size, stream, stack(RecordContext::STATE), when_.load() >= RecordContext::ALLOC};
        void *ptr = is_caching_ && !never_caches_ ? allocate_cached(index, request) : allocate_uncached(size);
        if (const auto *python = c10::impl::GPUTrace::get_trace())
            (*python)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        return ptr;
    }

    // Tries each way in the order in which PyTorch does.
    void *allocate_cached(c10::DeviceIndex index, const Request &request) {
        if (void *ptr = at(index)->reuse(request)) return ptr;
        void *ptr = nullptr;
        recover(index, request,
                [&](Device &device) { return (ptr = device.allocate(request)) || (ptr = device.borrow(request)); });
        return ptr;
    }

    // Calls `serve` and, if that finds no memory, waits for the device and calls it again.
    template <class Serve>
    void recover(c10::DeviceIndex index, const Request &request, Serve serve) {
        collect_sent_tensors();
        std::optional<Locked> locked(at(index));
        Device &device = **locked;
        if (serve(device)) return;

        std::list<Idle> idle;
        for (c10::DeviceIndex rival = 0; rival < count_; rival++) {
            Device *other = devices_[rival];
            if (!other || other->manager != device.manager || other->pools.is_capturing()) continue;
            idle.emplace_back(*other, request.stack).hand_over();
            idle.back().release_dead_pools(DEFAULT_POOL);
        }
        device.books.stats.num_alloc_retries++;
        if (serve(device)) return;
        std::string cause = subpool_last_error();
        idle.clear(), locked.reset();
        fail(index, request, cause);
    }

    void *allocate_uncached(size_t size) {
        void *ptr;
        C10_CUDA_CHECK(cudaMalloc(&ptr, size));
        std::lock_guard lock(mutex_);
        return *uncached_.insert(ptr).first;
    }

    [[noreturn]] void fail(c10::DeviceIndex index, const Request &request, const std::string &cause) {
        const auto &[size, stream, called_by, traces_stack] = request;
        std::optional<Locked> locked(at(index));
        Device &device = **locked;
        auto [free, total] = device.memory_info();
        device.books.refresh(called_by);
        device.books.stats.num_ooms++;
        device.books.trace(TraceEntry::OOM, free, size, stream, DEFAULT_POOL, called_by);
        size_t allocated = device.books.stats.allocated_bytes[0].current,
               reserved = device.books.stats.reserved_bytes[0].current;
        size_t allowed = std::min(device.manager->limit(), total);
        // An observer may take a snapshot, and Python's lock.
        locked.reset();
        c10::reportOutOfMemoryToProfiler(size, allocated, reserved, {c10::kCUDA, index});
        auto observers = (std::lock_guard(mutex_), observers_);
        for (const auto &observer : observers) observer(index, size, allowed, free);
        TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                         int(index), " has a total capacity of ", format_size(total), " of which ", format_size(free),
                         " is free. ", allowed < total ? format_size(allowed) + " allowed; " : "",
                         format_size(allocated), " is allocated by PyTorch, and ",
                         format_size(reserved - std::min(reserved, allocated)),
                         " is reserved but unallocated. subpool: ", cause);
    }

    std::shared_ptr<Manager> shared_;
    Options options_{};
    CUDAAllocator *replaced_ = nullptr;
    std::atomic<int> count_ = 0;
    std::atomic<Device *> devices_[C10_COMPILE_TIME_MAX_GPUS] = {};
    static constexpr c10::DeviceIndex NONE = -1, SEVERAL = -2;
    // The device that has been used, if there is just one.
    std::atomic<c10::DeviceIndex> sole_ = NONE;
    std::atomic<bool> is_caching_ = true;
    const bool never_caches_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    std::atomic<CreateContextFn> gather_ = nullptr;
    std::atomic<RecordContext> when_ = RecordContext::NEVER;

    // For the fields below.
    std::mutex mutex_;
    // The history that a new device gets.
    History settings_;
    std::deque<AnnotationEntry> annotations_;
    std::vector<OutOfMemoryObserver> observers_;
    std::set<void *> uncached_;
    c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace subpool_torch
