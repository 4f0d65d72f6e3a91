// The handles by which tensors go to other processes.

#pragma once

#include <cstring>

#include "books.h"

namespace subpool_torch {

// PyTorch's own allocator reads the first byte as a version, and refuses this one as too new.
inline const std::string OUR_HANDLE = "\x7fsubpool";

inline std::string handle_of(void *base, Block &block) {
    if (!block.exported) block.exported = own(subpool_export_end, subpool_export_begin, context(), base);
    const void *bytes;
    size_t size;
    check(subpool_export_handle(block.exported.get(), &bytes, &size));
    return OUR_HANDLE + std::string(static_cast<const char *>(bytes), size);
}

// Opens the handle of a process that has PyTorch's own allocator: a version, `c`, and the driver's handle.
inline std::shared_ptr<void> open_native(const std::string &handle) {
    cudaIpcMemHandle_t native;
    TORCH_CHECK(handle.size() == 2 + sizeof native && handle[1] == 'c',
                "subpool: cannot open a tensor from expandable segments; enable subpool in the process that sends it");
    std::memcpy(&native, handle.data() + 2, sizeof native);
    void *ptr;
    C10_CUDA_CHECK(cudaIpcOpenMemHandle(&ptr, native, cudaIpcMemLazyEnablePeerAccess));
    return {ptr, [device = c10::cuda::current_device()](void *ptr) {
                c10::cuda::CUDAGuard guard(device);
                C10_CUDA_CHECK_WARN(cudaIpcCloseMemHandle(ptr));
            }};
}

inline std::shared_ptr<void> open_handle(const std::string &handle, const subpool_pool *pool) {
    if (!handle.starts_with(OUR_HANDLE)) return open_native(handle);
    void *ptr;
    auto imported = own(subpool_import_close, subpool_import_open, pool, handle.data() + OUR_HANDLE.size(),
                        handle.size() - OUR_HANDLE.size(), &ptr);
    return {imported, ptr};
}

}  // namespace subpool_torch
