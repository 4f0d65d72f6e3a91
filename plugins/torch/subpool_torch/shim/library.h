// The C library's handles and errors, in C++.

#pragma once

#include <pthread.h>

#include <memory>
#include <optional>

#include <c10/util/Exception.h>

#include "subpool.h"

namespace subpool_torch {

inline void check(subpool_status status) { TORCH_CHECK(status == SUBPOOL_OK, "subpool: ", subpool_last_error()); }

inline bool is_shortage(subpool_status status) {
    return status == SUBPOOL_OUT_OF_MEMORY || status == SUBPOOL_LIMIT_EXCEEDED;
}

// Calls `make` with the arguments and a place for a handle, which `end` will end.
template <class Handle, class Result, class Make, class... Arguments>
std::shared_ptr<Handle> own(Result (*end)(Handle *), Make make, Arguments... arguments) {
    Handle *handle;
    check(make(arguments..., &handle));
    return std::shared_ptr<Handle>(handle, end);
}

// The one context. It is never destroyed, as tensors can outlive every destructor.
inline subpool_context *context() {
    static subpool_context *const context = [] {
        subpool_context *made;
        check(subpool_context_create(nullptr, &made));
        return made;
    }();
    return context;
}

// What the library knows of the live block that contains `ptr`.
inline std::optional<subpool_info> look_up(const void *ptr) {
    subpool_info info{};
    info.struct_size = sizeof info;
    return subpool_lookup(context(), ptr, &info) ? std::nullopt : std::optional(info);
}

// Whether the devices were in use before a fork made this process. CUDA does not work in it, and it must leave its
// parent's memory alone, but its garbage collector still frees the tensors that it has inherited.
inline bool is_forked = false;

inline void watch_forks() {
    [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
}

}  // namespace subpool_torch
