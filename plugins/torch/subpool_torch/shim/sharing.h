// The handles by which tensors go to other processes.

#pragma once

#include "books.h"

namespace subpool_torch {

// PyTorch's own allocator reads the first byte as a version, and refuses this one as too new. `_sharing.py` has it too.
inline const std::string OUR_HANDLE = "\x7fsubpool";

inline std::string our_handle_of(void *base, Block &block) {
    if (!block.exported) block.exported = own(subpool_export_end, subpool_export_begin, context(), base);
    const void *bytes;
    size_t size;
    check(subpool_export_handle(block.exported.get(), &bytes, &size));
    return OUR_HANDLE + std::string(static_cast<const char *>(bytes), size);
}

// What PyTorch's own allocator sends for a plain region: a version, `c`, and the driver's handle.
inline std::string native_handle_of(void *region) {
    cudaIpcMemHandle_t handle;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, region));
    return std::string{2, 'c'} + std::string(reinterpret_cast<const char *>(&handle), sizeof handle);
}

inline std::pair<std::shared_ptr<subpool_import>, void *> open_handle(const std::string &handle,
                                                                      const subpool_pool *pool) {
    void *ptr;
    auto imported = own(subpool_import_close, subpool_import_open, pool, handle.data() + OUR_HANDLE.size(),
                        handle.size() - OUR_HANDLE.size(), &ptr);
    return {std::move(imported), ptr};
}

// Frees the tensors that were dropped here after they were sent, and that their receivers have now dropped too.
inline void collect_sent_tensors() {
    for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
        c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
}

}  // namespace subpool_torch
