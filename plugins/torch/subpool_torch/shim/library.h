// The C library's handles and errors, in C++.

#pragma once

#include <memory>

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

}  // namespace subpool_torch
