// A `MemPool`'s allocator, and a follower of the trace as NCCL is, which write down what they see in one list.

#include <algorithm>
#include <string>

#include <c10/cuda/CUDACachingAllocator.h>

using namespace c10::cuda::CUDACachingAllocator;
using c10::CachingDeviceAllocator::TraceEntry;

static std::string seen;

extern "C" {

void *get_segment(size_t size) {
    void *ptr = nullptr;
    cudaMalloc(&ptr, size);
    return seen += "get ", ptr;
}

void put_segment(void *ptr) { seen += "put ", cudaFree(ptr); }

void follow(unsigned long long first, unsigned long long second) {
    seen.clear();
    attachAllocatorTraceTracker([=](const TraceEntry &entry) {
        if (entry.mempool_ != c10::MempoolId_t(first, second)) return;
        if (entry.action_ == TraceEntry::SEGMENT_ALLOC) seen += "alloc ";
        if (entry.action_ == TraceEntry::SEGMENT_FREE) seen += "free ";
    });
}

const char *what_was_seen() { return seen.c_str(); }

// The sizes of the pool's segments in MiB, in the order in which NCCL registers them.
const char *registration_order(unsigned long long first, unsigned long long second) {
    static std::string sizes;
    auto segments = snapshot({first, second}).segments;
    std::ranges::sort(segments, {}, &SegmentInfo::registration_counter);
    sizes.clear();
    for (const auto &each : segments) sizes += each.registration_counter < 0 ? "? " : std::to_string(each.total_size >> 20) + " ";
    return sizes.c_str();
}
}
