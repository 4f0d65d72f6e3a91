// When a stream's freed memory may leave it.
//
// Programs free a tensor while other streams, or graphs, still use it, because PyTorch gives its memory only to its
// own stream. So a fence here covers the whole device, and never calls the stream, which may have been destroyed.
// Nothing can ask about the whole device without ruining another library's capture. By default a stream therefore
// declines to record, except just after a wait for the device.

#pragma once

#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include "library.h"

namespace subpool_torch {

// While this lives, the thread's calls leave other threads' captures alone.
struct Relaxed : c10::cuda::CUDAStreamCaptureModeGuard {
    Relaxed() : CUDAStreamCaptureModeGuard(cudaStreamCaptureModeRelaxed) {}
};

inline void wait_for_device(c10::DeviceIndex device) {
    c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
}

inline bool is_capturing(c10::cuda::CUDAStream stream) {
    c10::cuda::CUDAGuard guard(stream.device_index());
    cudaStreamCaptureStatus status;
    // The default stream gives an error if a stream that it would wait for is capturing.
    if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
    (void)cudaGetLastError();
    return true;
}

class Fences {
public:
    explicit Fences(c10::DeviceIndex device) : device_(device) {}

    // The device has finished all the work that was queued before any free so far.
    std::atomic<bool> is_idle = false;

    // A graph's work is launched after any fence. Once this has returned with `true`, no event is being recorded.
    void set_has_graphs(bool has_graphs) {
        std::lock_guard lock(mutex_);
        has_graphs_ = has_graphs;
    }

    // Registers a stream. One that `is_early` also records while the device is busy.
    std::shared_ptr<subpool_stream> add_stream(cudaStream_t native, bool is_early) {
        subpool_stream_ops ops{};
        ops.struct_size = sizeof ops;
        ops.record = [](void *user, void **fence) {
            auto &stream = *static_cast<Stream *>(user);
            if (stream.fences.is_idle) return *fence = nullptr, SUBPOOL_OK;
            return stream.is_early ? stream.fences.record(reinterpret_cast<cudaEvent_t *>(fence)) : SUBPOOL_UNSUPPORTED;
        };
        // It is called only within an allocation on the stream, which therefore exists.
        ops.wait_for = [](void *user, void *fence) {
            auto &stream = *static_cast<Stream *>(user);
            return fence ? stream.fences.wait_for(stream.native, static_cast<cudaEvent_t>(fence)) : SUBPOOL_OK;
        };
        ops.release_stream = [](void *user) { delete static_cast<Stream *>(user); };
        ops.query = [](void *fence, bool *is_complete) {
            cudaError_t error = ask(cudaEventQuery, fence);
            *is_complete = error == cudaSuccess;
            return status_of(error == cudaErrorNotReady ? cudaSuccess : error);
        };
        ops.wait = [](void *fence) { return status_of(ask(cudaEventSynchronize, fence)); };
        ops.release_fence = [](void *fence) { ask(cudaEventDestroy, fence); };
        return own(subpool_stream_destroy, subpool_stream_create, &ops, new Stream{*this, native, is_early});
    }

private:
    struct Stream {
        Fences &fences;
        cudaStream_t native;
        bool is_early;
    };

    // Makes calls that throw nothing and leave no error behind, as the library's callbacks must.
    template <class Calls>
    static cudaError_t quietly(Calls calls) {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        (void)cudaThreadExchangeStreamCaptureMode(&mode);
        cudaError_t error = calls();
        (void)cudaThreadExchangeStreamCaptureMode(&mode);
        if (error) (void)cudaGetLastError();
        return error;
    }

    // A null fence is complete.
    static cudaError_t ask(cudaError_t (*call)(cudaEvent_t), void *fence) {
        return fence ? quietly([&] { return call(static_cast<cudaEvent_t>(fence)); }) : cudaSuccess;
    }

    static subpool_status status_of(cudaError_t error) {
        return error ? subpool_fail(SUBPOOL_PROVIDER_FAILED, error, "an event of the device failed") : SUBPOOL_OK;
    }

    // Makes calls on the device, and declines if there is a graph or they fail.
    template <class Calls>
    subpool_status unless_graphs(Calls calls) {
        std::lock_guard lock(mutex_);
        auto on_device = [&] {
            int previous = device_;
            cudaError_t error = cudaGetDevice(&previous);
            if (!error) error = cudaSetDevice(device_);
            if (!error) error = calls();
            if (previous != device_) (void)c10::cuda::MaybeSetDevice(previous);
            return error;
        };
        return has_graphs_ || quietly(on_device) ? SUBPOOL_UNSUPPORTED : SUBPOOL_OK;
    }

    subpool_status record(cudaEvent_t *event) {
        static void *const driver = dlopen("libcuda.so.1", RTLD_LAZY);
        static auto *const get_context = reinterpret_cast<int (*)(void **)>(dlsym(driver, "cuCtxGetCurrent"));
        // Drivers before CUDA 12.5 lack it.
        static auto *const record = reinterpret_cast<int (*)(void *, cudaEvent_t)>(dlsym(driver, "cuCtxRecordEvent"));
        if (!record) return SUBPOOL_UNSUPPORTED;
        return unless_graphs([&] {
            if (cudaError_t error = cudaEventCreateWithFlags(event, cudaEventDisableTiming)) return error;
            void *context;
            if (!get_context(&context) && !record(context, *event)) return cudaSuccess;
            return (void)cudaEventDestroy(*event), cudaErrorNotSupported;
        });
    }

    subpool_status wait_for(cudaStream_t stream, cudaEvent_t event) {
        return unless_graphs([&] { return cudaStreamWaitEvent(stream, event, 0); });
    }

    const c10::DeviceIndex device_;
    // The thread that answers other processes records too, and has no other lock.
    std::mutex mutex_;
    bool has_graphs_ = false;
};

}  // namespace subpool_torch
