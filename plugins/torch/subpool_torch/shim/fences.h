// The devices' providers, and the streams that are registered with them.

#pragma once

#include <map>
#include <mutex>

#include <c10/cuda/CUDAGuard.h>

#include "library.h"

namespace subpool_torch {

inline subpool_provider *provider_of(c10::DeviceIndex device) {
    static std::mutex mutex;
    static subpool_provider *providers[C10_COMPILE_TIME_MAX_GPUS];
    std::lock_guard lock(mutex);
    if (!providers[device]) check(subpool_provider_cuda(device, nullptr, &providers[device]));
    return providers[device];
}

struct Stream {
    c10::DeviceIndex device;
    cudaStream_t native;
    std::shared_ptr<subpool_stream> handle;

    bool is_capturing() const {
        c10::cuda::CUDAGuard guard(device);
        cudaStreamCaptureStatus status;
        // The default stream gives an error if a stream that it would wait for is capturing.
        if (cudaStreamIsCapturing(native, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
        (void)cudaGetLastError();
        return true;
    }
};

// PyTorch never destroys its own streams, so those stay registered. Any other may be destroyed once its
// blocks are freed, so it is retired with the last of them.
class Streams {
public:
    using Ref = std::shared_ptr<const Stream>;

    Ref get(c10::cuda::CUDAStream stream) {
        bool is_external = stream.id() != 0 && stream.id() % 2 == 0;
        return get(stream.device_index(), stream.stream(), !is_external);
    }

    Ref get(c10::DeviceIndex device, cudaStream_t native, bool lasts) {
        std::lock_guard lock(mutex_);
        Entry &entry = entries_[{device, native}];
        Ref stream = entry.known.lock();
        if (!stream) {
            auto handle = own(subpool_stream_destroy, subpool_stream_wrap, provider_of(device), 0, native);
            entry.known = stream = std::make_shared<const Stream>(Stream{device, native, std::move(handle)});
        }
        if (lasts) entry.kept = stream;
        return stream;
    }

    // Gives up a block's reference. A stream cannot be retired during its capture, so then it stays.
    void release(Ref stream) {
        std::lock_guard lock(mutex_);
        if (stream.use_count() > 1) return;
        if (stream->is_capturing()) entries_[{stream->device, stream->native}].kept = stream;
        else entries_.erase({stream->device, stream->native});
    }

    // Waits for each stream of `device`, which completes the frees on it.
    void synchronize(c10::DeviceIndex device) {
        std::vector<Ref> streams;
        {
            std::lock_guard lock(mutex_);
            for (const auto &[key, entry] : entries_) {
                if (Ref stream = entry.known.lock(); stream && key.first == device) streams.push_back(stream);
            }
        }
        c10::cuda::CUDAGuard guard(device);
        // This also covers the streams that have been retired.
        C10_CUDA_CHECK(cudaDeviceSynchronize());
        for (const Ref &stream : streams) check(subpool_stream_synchronize(stream->handle.get()));
    }

private:
    struct Entry {
        std::weak_ptr<const Stream> known;
        Ref kept;
    };

    std::mutex mutex_;
    std::map<std::pair<c10::DeviceIndex, cudaStream_t>, Entry> entries_;
};

inline Streams &streams() {
    static auto *const all = new Streams;
    return *all;
}

}  // namespace subpool_torch
