// The resource for RMM, on the stand-in for the driver, which aborts if a stream is used after it was destroyed.

#include <cassert>

#include <rmm/mr/per_device_resource.hpp>
#include <subpool_rmm.hpp>

extern "C" void stand_in_stall(cudaStream_t stream, int is_stalled);
extern "C" int stand_in_stream_waits;

constexpr size_t MIB = 1 << 20;

cudaStream_t new_stream() {
    cudaStream_t stream;
    return cudaStreamCreate(&stream), stream;
}

void another_stream_waits_for_one_that_has_been_destroyed(size_t size) {
    subpool::device_resource ours;
    rmm::device_async_resource_ref resource(ours);
    cudaStream_t first = new_stream(), second = new_stream();
    stand_in_stall(first, 1);
    void *ptr = resource.allocate(first, size, 256);
    resource.deallocate(first, ptr, size, 256);
    assert(resource.allocate(first, size, 256) == ptr);
    resource.deallocate(first, ptr, size, 256);
    cudaStreamDestroy(first);

    int waits = stand_in_stream_waits;
    void *for_cpu = resource.allocate_sync(size, 256), *other = resource.allocate(second, size, 256);
    assert(for_cpu != ptr && (other != ptr || stand_in_stream_waits > waits));
    resource.deallocate(second, other, size, 256), resource.deallocate_sync(for_cpu, size, 256);
    assert(ours.pool().stats().used == 0 && ours.pool().stats().released == 0);
}

void a_full_device_takes_another_streams_memory_and_then_throws() {
    subpool::device_resource ours;
    cudaStream_t first = new_stream(), second = new_stream();
    stand_in_stall(first, 1);
    ours.deallocate(first, ours.allocate(first, 700 * MIB), 700 * MIB);
    void *ptr = ours.allocate(second, 700 * MIB);
    try {
        (void)ours.allocate(second, 700 * MIB);
        assert(false);
    } catch (const rmm::out_of_memory &) {
        ours.deallocate(second, ptr, 700 * MIB);
    }
}

void a_capture_is_not_ruined_and_keeps_its_blocks() {
    subpool::device_resource ours;
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    void *ptr = ours.allocate(stream, 4 * MIB);
    ours.deallocate(stream, ptr, 4 * MIB);
    ours.deallocate(stream, ours.allocate(stream, 8 * MIB), 8 * MIB);
    assert(cudaStreamEndCapture(stream, &graph) == cudaSuccess && ours.pool().stats().used == 12 * MIB);
}

void streams_come_and_go() {
    subpool::device_resource ours, copy = ours;
    assert(ours == copy && ours != subpool::device_resource() && !ours.allocate(cudaStreamLegacy, 0));
    for (int round = 0; round < 1100; round++) {
        cudaStream_t stream = new_stream();
        void *ptr = ours.allocate(stream, 1000, 1);
        assert(reinterpret_cast<size_t>(ptr) % 256 == 0);
        copy.deallocate(stream, ptr, 1000);
        cudaStreamDestroy(stream);
    }
    assert(ours.pool().stats().peak_reserved <= 4 * MIB);
}

int main() {
    another_stream_waits_for_one_that_has_been_destroyed(1000);
    another_stream_waits_for_one_that_has_been_destroyed(8 * MIB);
    a_full_device_takes_another_streams_memory_and_then_throws();
    a_capture_is_not_ruined_and_keeps_its_blocks();
    streams_come_and_go();
    size_t free, total;
    assert(cudaMemGetInfo(&free, &total) == cudaSuccess && free == total);
    std::puts("The resource for RMM passed.");
}
