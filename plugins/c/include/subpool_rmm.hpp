// subpool as a memory resource of CCCL, for RMM from 26.06 and for cuDF. It needs C++20.
//
//     rmm::mr::set_current_device_resource(subpool::device_resource());
//
// It keeps what RMM's pool guarantees:
// - A stream reuses what it has freed at once. Any other waits, on the device, for an event that is recorded at that free,
//   or at a later one.
// - So a stream is used only within the calls that name it, and may be destroyed at any other time. The per-thread
//   stream is another one on each thread.
// - Idle memory stays in the pool, and a request that does not fit throws `rmm::out_of_memory`.

#ifndef SUBPOOL_RMM_HPP
#define SUBPOOL_RMM_HPP

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include <cuda_runtime_api.h>
#include <cuda/memory_resource>
#include <rmm/error.hpp>

#include "subpool.hpp"

namespace subpool {
namespace detail {

// Makes a call that leaves graph captures alone, and no error behind.
template <class Call>
cudaError_t quietly(Call call) noexcept {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t code = call();
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    if (code) (void)cudaGetLastError();
    return code;
}

inline subpool_status status_of(cudaError_t code) noexcept {
    return code ? subpool_fail(SUBPOOL_PROVIDER_FAILED, code, "an event of a stream failed") : SUBPOOL_OK;
}

// The fence of several frees in a row, as recording an event again costs far less than making, asking and ending one.
class event {
public:
    explicit event(cudaEvent_t raw) : raw(raw) {}
    event(const event &) = delete;
    ~event() { quietly([&] { return cudaEventDestroy(raw); }); }

    const cudaEvent_t raw;

    // Whether it will not be recorded again.
    bool is_full() const { return records_ == MOST_RECORDS; }

    cudaError_t record(cudaStream_t on) {
        cudaError_t code = cudaEventRecord(raw, on);
        return records_++, code;
    }

    cudaError_t query() {
        if (is_over_) return cudaSuccess;
        bool was_full = is_full();
        cudaError_t code = quietly([&] { return cudaEventQuery(raw); });
        if (was_full && !code) is_over_ = true;
        return code;
    }

private:
    static constexpr int MOST_RECORDS = 32;

    std::atomic<int> records_ = 0;
    std::atomic<bool> is_over_ = false;
};

// The library's view of one CUDA stream.
class queue {
public:
    // While one of these lives, the thread is in a call that names the stream.
    class named {
    public:
        named(const queue &which, cudaStream_t native, bool is_free)
            : outer_(std::exchange(current_, this)), which_(which), native_(native), is_free_(is_free) {}
        named(const named &) = delete;
        ~named() { current_ = outer_; }

    private:
        friend queue;
        const named *outer_;
        const queue &which_;
        cudaStream_t native_;
        bool is_free_;
    };

    queue() : handle(table(), this) {}
    queue(const queue &) = delete;

private:
    // Null before the stream's first free.
    using shared_event = std::shared_ptr<event>;

    static event *of(void *fence) { return static_cast<shared_event *>(fence)->get(); }
    bool is_named() const { return current_ && &current_->which_ == this; }

    // At any other time, the last event will do: it covers every free.
    subpool_status record(void **fence) {
        std::lock_guard lock(mutex_);
        if (is_named() && (!last_ || last_->is_full())) {
            cudaEvent_t raw;
            if (cudaError_t code = cudaEventCreateWithFlags(&raw, cudaEventDisableTiming)) return status_of(code);
            last_ = std::make_shared<event>(raw);
        }
        if (cudaError_t code = is_named() ? last_->record(current_->native_) : cudaSuccess) return status_of(code);
        return *fence = new shared_event(last_), SUBPOOL_OK;
    }

    // A free asks only so as to forget old fences, and has no use for an answer that it is about to outdate.
    static cudaError_t query(event *asked) {
        if (!asked) return cudaSuccess;
        return current_ && current_->is_free_ && !asked->is_full() ? cudaErrorNotReady : asked->query();
    }

    static subpool_stream_ops table() {
        subpool_stream_ops ops{};
        ops.flags = SUBPOOL_STREAM_THREAD_BOUND;
        ops.record = [](void *user, void **fence) { return static_cast<queue *>(user)->record(fence); };
        ops.wait_for = [](void *user, void *fence) -> subpool_status {
            if (!static_cast<queue *>(user)->is_named()) return SUBPOOL_UNSUPPORTED;
            return of(fence) ? status_of(cudaStreamWaitEvent(current_->native_, of(fence)->raw, 0)) : SUBPOOL_OK;
        };
        ops.query = [](void *fence, bool *is_complete) {
            cudaError_t code = query(of(fence));
            *is_complete = code == cudaSuccess;
            return status_of(code == cudaErrorNotReady ? cudaSuccess : code);
        };
        ops.wait = [](void *fence) {
            return status_of(of(fence) ? quietly([&] { return cudaEventSynchronize(of(fence)->raw); }) : cudaSuccess);
        };
        ops.release_fence = [](void *fence) { delete static_cast<shared_event *>(fence); };
        return ops;
    }

    static inline thread_local const named *current_ = nullptr;
    std::mutex mutex_;
    shared_event last_;

public:
    // It ends first, and asks for a last fence then.
    const stream handle;
};

}  // namespace detail

// The memory of one device. A copy is the same pool.
class device_resource {
public:
    // What it has unless it is given other options.
    static manager_options usual_options() {
        manager_options options;
        options.flags = manager_flags::device_waits;
        options.release_threshold = SIZE_MAX;
        options.pool.smallest_class = ALIGN;
        return options;
    }

    // For the current device. With `pool_flags::regions`, its blocks work with `cudaIpcGetMemHandle`.
    explicit device_resource(const manager_options &options = usual_options())
        : shared_(std::make_shared<shared>(subpool::pool(provider::cuda(current_device()), options))) {}

    const subpool::pool &pool() const noexcept { return shared_->pool; }

    [[nodiscard]] void *allocate(cuda::stream_ref on, size_t bytes, size_t alignment = ALIGN) {
        if (bytes == 0) return nullptr;
        auto queue = shared_->queue_of(on.get());
        if (!queue) return allocate_sync(bytes, alignment);
        detail::queue::named named(*queue, on.get(), false);
        return place(bytes, alignment, queue->handle);
    }

    void deallocate(cuda::stream_ref after, void *ptr, size_t, size_t = ALIGN) noexcept {
        if (!ptr) return;
        auto queue = shared_->queue_of(after.get());
        if (!queue) return shared_->keep(ptr);
        detail::queue::named named(*queue, after.get(), true);
        error ignored;
        pool().free(ptr, queue->handle, &ignored);
    }

    [[nodiscard]] void *allocate_sync(size_t bytes, size_t alignment = ALIGN) {
        return bytes ? place(bytes, alignment, {}) : nullptr;
    }

    void deallocate_sync(void *ptr, size_t bytes, size_t alignment = ALIGN) noexcept {
        deallocate(cuda::stream_ref(cudaStreamLegacy), ptr, bytes, alignment);
    }

    bool operator==(const device_resource &) const noexcept = default;
    friend void get_property(const device_resource &, cuda::mr::device_accessible) noexcept {}

private:
    static constexpr size_t ALIGN = 256;
    // Nothing says when a stream has been destroyed, so all are forgotten once there are this many.
    static constexpr size_t MOST_STREAMS = 1024;

    struct shared {
        explicit shared(subpool::pool from) : pool(std::move(from)) {}

        ~shared() {
            queues.clear();
            // Its memory is unmapped next, and `cudaFree` would wait too.
            int current = device;
            (void)cudaGetDevice(&current), (void)cudaSetDevice(device);
            (void)cudaDeviceSynchronize(), (void)cudaSetDevice(current);
            for (void *ptr : kept) detail::free_quietly(pool, ptr);
            error ignored;
            pool.manager().close(&ignored);
        }

        // Null for a stream that is being captured, as no event would say when its work is done.
        std::shared_ptr<detail::queue> queue_of(cudaStream_t native) {
            cudaStreamCaptureStatus capture;
            unsigned long long id;
            if (cudaStreamIsCapturing(native, &capture) || capture || cudaStreamGetId(native, &id))
                return (void)cudaGetLastError(), nullptr;
            decltype(queues) forgotten;
            std::lock_guard lock(mutex);
            if (auto found = queues.find(id); found != queues.end()) return found->second;
            if (queues.size() == MOST_STREAMS) queues.swap(forgotten);
            return queues[id] = std::make_shared<detail::queue>();
        }

        // A graph may use the block for as long as the resource lasts.
        void keep(void *ptr) {
            std::lock_guard lock(mutex);
            kept.push_back(ptr);
        }

        const int device = int(current_device());
        const subpool::pool pool;
        std::mutex mutex;
        // By id, which unlike a handle is never used twice.
        std::unordered_map<unsigned long long, std::shared_ptr<detail::queue>> queues;
        std::vector<void *> kept;
    };

    static uint32_t current_device() {
        int device = 0;
        if (cudaError_t code = cudaGetDevice(&device)) throw rmm::cuda_error(cudaGetErrorString(code));
        return uint32_t(device);
    }

    void *place(size_t bytes, size_t alignment, const stream &on) const {
        error failure;
        void *ptr = pool().allocate(bytes, std::max(alignment, ALIGN), on, &failure);
        if (failure.shortage()) throw rmm::out_of_memory(failure.what());
        if (failure) throw rmm::bad_alloc(failure.what());
        return ptr;
    }

    std::shared_ptr<shared> shared_;
};

static_assert(cuda::mr::resource_with<device_resource, cuda::mr::device_accessible>);

}  // namespace subpool

#endif
