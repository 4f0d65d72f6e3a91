// PyTorch's allocator interface, over the devices.

#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/env.h>

#include "device.h"
#include "sharing.h"

namespace subpool_torch {

// A device with its mutex held.
class Locked {
public:
    explicit Locked(Device &device) : device_(device), lock_(device.mutex) {}
    Device *operator->() const { return &device_; }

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

    // The manager of all devices, if they are to share one.
    std::shared_ptr<Manager> shared;

    Locked at(c10::DeviceIndex index) {
        check_index(index);
        if (!devices_[index]) {
            std::lock_guard lock(mutex_);
            if (!devices_[index]) {
                auto device = std::make_unique<Device>(index, shared);
                device->books.history = settings_;
                devices_[index] = device.release();
            }
        }
        return Locked(*devices_[index]);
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
        return owner_of(size ? allocate_on(size, streams().get(stream)) : nullptr, stream.device_index());
    }

    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return size ? allocate_on(size, streams().get(c10::cuda::current_device(), stream, !stream)) : nullptr;
    }

    void raw_delete(void *ptr) override {
        if (!ptr) return;
        if (const auto *python = c10::impl::GPUTrace::get_trace())
            (*python)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        if (auto device = device_of(ptr)) {
            Stack freed_by = stack(RecordContext::ALL);
            return at(*device)->free(ptr, freed_by);
        }
        std::unique_lock lock(mutex_);
        TORCH_CHECK(uncached_.erase(ptr), "invalid device pointer: ", ptr);
        C10_CUDA_CHECK_WARN(cudaFree(ptr));
    }

    c10::DeleterFnPtr raw_deleter() const override {
        return [](void *ptr) { instance().raw_delete(ptr); };
    }

    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        // A tensor may wrap memory from elsewhere, which is not ours to guard.
        auto index = device_of(data.get());
        if (!index) return;
        Streams::Ref user = streams().get(stream);
        Locked device = at(*index);
        auto *found = device->books.find(data.get());
        if (found && !std::ranges::count(found->second.streams, user)) found->second.streams.push_back(user);
    }

    void emptyCache(PoolId pool) override {
        // A private pool's memory has gone with its last user.
        if (pool != PoolId{0, 0}) return;
        Stack called_by = stack(RecordContext::ALL);
        each_used([&](const Locked &device) { device->empty_cache(called_by); });
    }

    void enable(bool is_caching) override { is_caching_ = is_caching; }
    bool isEnabled() const override { return is_caching_; }

    // Limits and statistics

    double getMemoryFraction(c10::DeviceIndex device) override { return at(device)->fraction(); }
    void setMemoryFraction(double fraction, c10::DeviceIndex device) override { at(device)->set_fraction(fraction); }

    void cacheInfo(c10::DeviceIndex index, size_t *largest) override {
        Locked device = at(index);
        subpool_stats stats = device->manager->stats();
        size_t limit = std::min(device->manager->limit(), stats.reserved + device->memory_info().first);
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
                if (segment.has_pages) sizes.emplace_back(nullptr, segment.is_small, segment.end - segment.address);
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
    int getPoolUseCount(c10::DeviceIndex device, PoolId id) override { return at(device)->pools.get(id)->users; }
    void setUseOnOOM(c10::DeviceIndex device, PoolId id, bool lends) override {
        at(device)->pools.get(id)->lends_on_shortage = lends;
    }
    void setNoSplit(c10::DeviceIndex device, PoolId id) override {
        at(device)->pools.get(id)->takes_whole_pages = true;
    }

    bool checkPoolLiveAllocations(c10::DeviceIndex device, PoolId id,
                                  const std::unordered_set<void *> &expected) override {
        auto live = at(device)->blocks_in(id);
        return live.size() == expected.size() &&
               std::ranges::all_of(expected, [&](void *ptr) { return live.count(reinterpret_cast<size_t>(ptr)); });
    }

    std::shared_ptr<AllocatorState> getCheckpointState(c10::DeviceIndex device, PoolId id) override {
        return at(device)->checkpoint(id);
    }

    CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
        auto saved = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(saved, "subpool: the checkpoint is another allocator's");
        Stack called_by = stack(RecordContext::STATE);
        CheckpointDelta delta{at(device)->restore(*saved, called_by), {}};
        for (const auto &[address, facts] : saved->blocks)
            delta.dataptrs_allocd.push_back(owner_of(reinterpret_cast<void *>(address), device));
        return delta;
    }

    // Other processes and other devices

    ShareableHandle shareIpcHandle(void *ptr) override {
        Locked device = holder_of(ptr);
        auto &[address, block] = *device->books.find(ptr);
        char *base = reinterpret_cast<char *>(address);
        return {static_cast<char *>(ptr) - base, handle_of(base, block)};
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        auto pool = at(c10::cuda::current_device())->pools.get({0, 0})->handle;
        return open_handle(handle, pool.get());
    }

    // Pages are open to every peer from the start. This is for the memory of others.
    void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex accessed) override {
        c10::cuda::CUDAGuard guard(device);
        cudaError_t status = cudaDeviceEnablePeerAccess(accessed, 0);
        if (status == cudaErrorPeerAccessAlreadyEnabled) (void)cudaGetLastError();
        else C10_CUDA_CHECK(status);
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
        info.config_metadata.expandable_segments = true, info.config_metadata.max_split_size = SIZE_MAX;
        info.device_traces.resize(count_);
        each_used([&](const Locked &device) {
            Books &books = device->books;
            for (const Segment &segment : books.refresh()) {
                if (only == PoolId{0, 0} || only == segment.pool) info.segments.push_back(books.describe(segment));
            }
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
        device->books.trace(TraceEntry::ANNOTATE, address, block.requested, block.streams[0]->native, block.pool->id,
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
        subpool_info info{};
        info.struct_size = sizeof info;
        if (subpool_lookup(context(), ptr, &info) || info.is_imported) return {};
        return info.key.device - 1;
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

    void *allocate_on(size_t size, Streams::Ref stream) {
        TORCH_CHECK_WITH(OutOfMemoryError, size < size_t(1) << 60,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        Stack called_by = stack(RecordContext::STATE);
        void *ptr = is_caching_ && !never_caches_
                        ? at(stream->device)->allocate(size, stream, called_by, when_.load() >= RecordContext::ALLOC)
                        : allocate_uncached(size);
        if (!ptr) fail(size, *stream, called_by);
        if (const auto *python = c10::impl::GPUTrace::get_trace())
            (*python)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        return ptr;
    }

    void *allocate_uncached(size_t size) {
        void *ptr;
        C10_CUDA_CHECK(cudaMalloc(&ptr, size));
        std::lock_guard lock(mutex_);
        return *uncached_.insert(ptr).first;
    }

    [[noreturn]] void fail(size_t size, const Stream &stream, const Stack &called_by) {
        std::string cause = subpool_last_error();
        std::optional<Locked> locked(at(stream.device));
        Device &device = *locked->operator->();
        auto [free, total] = device.memory_info();
        device.books.refresh(called_by);
        device.books.stats.num_ooms++;
        device.books.trace(TraceEntry::OOM, free, size, stream.native, {0, 0}, called_by);
        size_t allocated = device.books.stats.allocated_bytes[0].current,
               reserved = device.books.stats.reserved_bytes[0].current;
        size_t allowed = std::min(device.manager->limit(), total);
        // An observer may take a snapshot, and Python's lock.
        locked.reset();
        c10::reportOutOfMemoryToProfiler(size, allocated, reserved, {c10::kCUDA, stream.device});
        auto observers = (std::lock_guard(mutex_), observers_);
        for (const auto &observer : observers) observer(stream.device, size, allowed, free);
        TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                         int(stream.device), " has a total capacity of ", format_size(total), " of which ",
                         format_size(free), " is free. ", allowed < total ? format_size(allowed) + " allowed; " : "",
                         format_size(allocated), " is allocated by PyTorch, and ",
                         format_size(reserved - std::min(reserved, allocated)),
                         " is reserved but unallocated. subpool: ", cause);
    }

    std::atomic<int> count_ = 0;
    std::atomic<Device *> devices_[C10_COMPILE_TIME_MAX_GPUS] = {};
    std::atomic<bool> is_caching_ = true;
    const bool never_caches_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    std::atomic<CreateContextFn> gather_ = nullptr;
    std::atomic<RecordContext> when_ = RecordContext::NEVER;

    // For the fields below. No device is locked under it.
    std::mutex mutex_;
    // What a device's history starts as.
    History settings_;
    std::deque<AnnotationEntry> annotations_;
    std::vector<OutOfMemoryObserver> observers_;
    std::set<void *> uncached_;
    c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace subpool_torch
