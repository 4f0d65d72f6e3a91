// subpool under RMM. It runs a job of vectors on several streams, on RMM's pool and on ours, and compares the results.
// Given allocation logs in RMM's format, it also replays each ten times on both, and prints the time and the footprint.

#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <ranges>
#include <sstream>

#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <subpool_rmm.hpp>

// Each stream copies numbers through a chain of vectors, each of which is freed while its copy is still queued.
std::vector<int> job() {
    std::mt19937 random(1);
    std::vector<int> numbers(1 << 22), results;
    std::iota(numbers.begin(), numbers.end(), 0);
    std::vector<rmm::cuda_stream> streams(4);
    std::vector<rmm::device_uvector<int>> vectors;
    for (rmm::cuda_stream &stream : streams) {
        int *data = vectors.emplace_back(numbers.size(), stream).data();
        RMM_CUDA_TRY(cudaMemcpyAsync(data, numbers.data(), numbers.size() * sizeof(int), cudaMemcpyDefault, stream.value()));
    }
    for (int step = 0; step < 2000; step++) {
        size_t index = random() % streams.size(), dropped = random() % 4000;
        rmm::device_uvector<int> shorter(vectors[index].size() - dropped, streams[index]);
        RMM_CUDA_TRY(cudaMemcpyAsync(shorter.data(), vectors[index].data() + dropped, shorter.size() * sizeof(int),
                                     cudaMemcpyDefault, streams[index].value()));
        vectors[index] = std::move(shorter);
    }
    for (size_t index = 0; index < streams.size(); index++) {
        for (size_t at = 0; at < vectors[index].size(); at += 9973) results.push_back(vectors[index].element(at, streams[index]));
    }
    return results;
}

template <class Resource, class Reserved>
void replay(const char *path, const char *name, Resource resource, Reserved peak_reserved) {
    struct Call {
        bool allocates;
        void **ptr;
        size_t size;
        cuda::stream_ref stream;
    };
    std::map<std::string, rmm::cuda_stream> streams;
    std::map<std::string, void *> pointers;
    std::vector<Call> calls;
    size_t live = 0, peak = 0;
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        std::string cells[6];
        std::istringstream row(line);
        for (std::string &cell : cells) std::getline(row, cell, ',');
        auto &[thread, time, action, pointer, size, stream] = cells;
        if (action != "allocate" && action != "free") continue;
        Call &call = calls.emplace_back(action == "allocate", &pointers[pointer], std::stoull(size), streams[stream].value());
        peak = std::max(peak, live += call.allocates ? call.size : -call.size);
    }
    auto nanos_of_a_pass = [&] {
        auto start = std::chrono::steady_clock::now();
        for (auto [allocates, ptr, size, stream] : calls) {
            if (allocates) *ptr = resource.allocate(stream, size, 256);
            else resource.deallocate(stream, std::exchange(*ptr, nullptr), size, 256);
        }
        std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
        for (auto [allocates, ptr, size, stream] : calls | std::views::reverse) {
            if (*ptr) resource.deallocate(stream, std::exchange(*ptr, nullptr), size, 256);
        }
        return time.count() / calls.size();
    };
    std::printf("| %s | %s |", path, name);
    for (int pass = 1; pass <= 10; pass++) {
        double nanos = nanos_of_a_pass();
        if (pass == 1 || pass == 10) std::printf(" pass %d: %.0f ns a call, %.3f |", pass, nanos, double(peak_reserved(resource)) / peak);
    }
    std::puts("");
}

int main(int count, char **paths) {
    auto theirs = [] { return rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource(), 0); };
    rmm::mr::set_current_device_resource(theirs());
    std::vector<int> expected = job();
    rmm::mr::set_current_device_resource(subpool::device_resource());
    bool is_equal = job() == expected;
    rmm::mr::reset_current_device_resource();
    std::puts(is_equal ? "The results are equal." : "The results differ.");

    for (int index = 1; index < count; index++) {
        replay(paths[index], "RMM's pool", theirs(), [](auto &pool) { return pool.pool_size(); });
        replay(paths[index], "subpool", subpool::device_resource(), [](auto &ours) { return ours.pool().stats().peak_reserved; });
    }
    return !is_equal;
}
