// Freed blocks that wait for the streams of `record_stream`.

#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "fences.h"

namespace subpool_torch {

class Recorded {
public:
    // Makes `block` wait for the work that `streams` have now.
    void add(void *block, std::span<const c10::cuda::CUDAStream> streams) {
        // Should a call fail, the block waits for good.
        events_left_[block] = streams.size();
        for (c10::cuda::CUDAStream stream : streams) {
            c10::cuda::CUDAGuard guard(stream.device_index());
            std::vector<cudaEvent_t> &spare = spare_[stream.device_index()];
            cudaEvent_t event;
            if (spare.empty()) C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
            else event = spare.back(), spare.pop_back();
            C10_CUDA_CHECK(cudaEventRecord(event, stream));
            queues_[{stream.device_index(), stream}].push_back({event, block});
        }
    }

    bool is_empty() const { return queues_.empty(); }

    // Calls `visit` with each block whose events are complete: all of them, if it `waits`.
    template <class Visit>
    void take_complete(bool waits, Visit visit) {
        if (is_empty()) return;
        Relaxed relaxed;
        for (auto entry = queues_.begin(); entry != queues_.end();) {
            auto &[stream, queue] = *entry;
            while (!queue.empty() && is_complete(queue.front().first, waits)) {
                auto [event, block] = queue.front();
                queue.pop_front();
                spare_[stream.first].push_back(event);
                if (--events_left_[block] == 0) events_left_.erase(block), visit(block);
            }
            entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
        }
    }

private:
    static bool is_complete(cudaEvent_t event, bool waits) {
        cudaError_t error = waits ? cudaEventSynchronize(event) : cudaEventQuery(event);
        if (error == cudaErrorNotReady) return (void)cudaGetLastError(), false;
        C10_CUDA_CHECK(error);
        return true;
    }

    // Each stream's events, with their blocks, in the order in which they complete.
    std::map<std::pair<c10::DeviceIndex, cudaStream_t>, std::deque<std::pair<cudaEvent_t, void *>>> queues_;
    std::map<void *, size_t> events_left_;
    std::map<c10::DeviceIndex, std::vector<cudaEvent_t>> spare_;
};

}  // namespace subpool_torch
