// `torch.empty` and its free, with no Python round them.

#include <thread>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAFunctions.h>

// On each thread, every size in turn replaces the tensor in its slot.
extern "C" void replace_tensors(size_t threads, size_t live, size_t count, const int64_t *slots, const int64_t *sizes) {
    std::vector<std::jthread> running;
    while (running.size() < threads) {
        running.emplace_back([=] {
            // Until a thread has a context, each question about its device is slow.
            c10::cuda::device_synchronize();
            std::vector<at::Tensor> tensors(live);
            for (size_t step = 0; step < count; step++)
                tensors[slots[step]] = at::empty({sizes[step]}, at::device(at::kCUDA).dtype(at::kByte));
        });
    }
}
