// subpool for C++17. subpool.h is the reference for what each call does.
//
//     subpool::pool pool(subpool::provider::host());
//     subpool::block block = pool.make_block(1000);
//
// - Handles own what they name, and may end in any order. A copy names the same thing.
// - A call that can fail takes an `error *` last. Given one, it reports there, and returns an empty value. Otherwise
//   it throws `error` or, in a program without exceptions, aborts.
// - `get()` gives the C handle, for the calls that have no wrapper here.

#ifndef SUBPOOL_HPP
#define SUBPOOL_HPP

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <memory_resource>
#include <new>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "subpool.h"

namespace subpool {

enum class status : subpool_status {
    ok = SUBPOOL_OK,
    invalid_argument = SUBPOOL_INVALID_ARGUMENT,
    invalid_size = SUBPOOL_INVALID_SIZE,
    invalid_alignment = SUBPOOL_INVALID_ALIGNMENT,
    invalid_pointer = SUBPOOL_INVALID_POINTER,
    limit_exceeded = SUBPOOL_LIMIT_EXCEEDED,
    out_of_memory = SUBPOOL_OUT_OF_MEMORY,
    unsupported = SUBPOOL_UNSUPPORTED,
    provider_failed = SUBPOOL_PROVIDER_FAILED,
    io_failed = SUBPOOL_IO_FAILED,
    asleep = SUBPOOL_ASLEEP,
    invalid_handle = SUBPOOL_INVALID_HANDLE,
    internal = SUBPOOL_INTERNAL,
};

enum class memory : uint32_t {
    host = SUBPOOL_MEMORY_HOST,
    device = SUBPOOL_MEMORY_DEVICE,
    shared = SUBPOOL_MEMORY_SHARED,
};

enum class strategy : uint32_t {
    arena = SUBPOOL_ARENA,
    bucket = SUBPOOL_BUCKET,
    buddy = SUBPOOL_BUDDY,
    direct = SUBPOOL_DIRECT,
};

enum class manager_flags : uint32_t {
    none = 0,
    zeroed = SUBPOOL_ZEROED,
    device_waits = SUBPOOL_DEVICE_WAITS,
    may_sleep = SUBPOOL_MAY_SLEEP,
    requested_sizes = SUBPOOL_REQUESTED_SIZES,
    origins = SUBPOOL_ORIGINS,
    no_sanitizers = SUBPOOL_NO_SANITIZERS,
};

enum class pool_flags : uint32_t {
    none = 0,
    regions = SUBPOOL_POOL_REGIONS,
    fixed_pages = SUBPOOL_POOL_FIXED_PAGES,
    shared_pages = SUBPOOL_POOL_SHARED_PAGES,
    level_zero_pages = SUBPOOL_POOL_LEVEL_ZERO_PAGES,
    prefer_node = SUBPOOL_POOL_PREFER_NODE,
    require_node = SUBPOOL_POOL_REQUIRE_NODE,
};

enum class cause : uint32_t {
    limit = SUBPOOL_CAUSE_LIMIT,
    device = SUBPOOL_CAUSE_DEVICE,
    pending = SUBPOOL_CAUSE_PENDING,
    fragmentation = SUBPOOL_CAUSE_FRAGMENTATION,
};

constexpr manager_flags operator|(manager_flags a, manager_flags b) { return manager_flags(uint32_t(a) | uint32_t(b)); }
constexpr pool_flags operator|(pool_flags a, pool_flags b) { return pool_flags(uint32_t(a) | uint32_t(b)); }

// Picks a sub-pool.
struct key {
    subpool::memory memory = subpool::memory::host;
    uint64_t device = 0;
    uint32_t access = 0;

    static key of(subpool_key raw) { return {subpool::memory(raw.memory_type), raw.device, raw.access}; }
    operator subpool_key() const { return {uint32_t(memory), access, device}; }
};

namespace detail {

template <class Struct>
Struct blank() {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

template <class Exception>
[[noreturn]] void raise(Exception exception) {
#ifdef __cpp_exceptions
    throw exception;
#else
    std::fprintf(stderr, "subpool: %s\n", exception.what());
    std::abort();
#endif
}

}  // namespace detail

// A failure, or none: it is false until one is reported to it.
class error : public std::exception {
public:
    error() = default;
    // For a mapping that refuses a key.
    error(subpool::status status, std::string message) : status_(status), message_(std::move(message)) {}

    // This thread's last failure, which the C library has returned `code` for.
    static error last(subpool_status code) {
        error made(subpool::status(code), subpool_last_error());
        made.driver_code_ = subpool_last_driver_code();
        if (auto held = detail::blank<subpool_shortage>(); subpool_last_shortage(&held)) made.shortage_ = held;
        return made;
    }

    explicit operator bool() const noexcept { return status_ != subpool::status::ok; }
    subpool::status status() const noexcept { return status_; }
    const char *what() const noexcept override { return message_.c_str(); }
    int64_t driver_code() const noexcept { return driver_code_; }

    // These two are empty unless it was for lack of memory.
    const std::optional<subpool_shortage> &shortage() const noexcept { return shortage_; }
    std::optional<subpool::cause> cause() const noexcept {
        return shortage_ ? std::optional(subpool::cause(shortage_->cause)) : std::nullopt;
    }

private:
    subpool::status status_ = subpool::status::ok;
    std::string message_;
    int64_t driver_code_ = 0;
    std::optional<subpool_shortage> shortage_;
};

// Reports what a C function has returned, as every call here does. Returns whether it has succeeded.
inline bool check(subpool_status code, error *failure = nullptr) {
    if (code != SUBPOOL_OK && !failure) detail::raise(error::last(code));
    if (failure && (code != SUBPOOL_OK || *failure)) *failure = code == SUBPOOL_OK ? error() : error::last(code);
    return code == SUBPOOL_OK;
}

// What `memory_resource` and `allocator` throw, as the containers expect.
class bad_alloc : public std::bad_alloc {
public:
    explicit bad_alloc(error failure) : failure_(std::move(failure)) {}
    const char *what() const noexcept override { return failure_.what(); }
    const error &failure() const noexcept { return failure_; }

private:
    error failure_;
};

// Owns a C handle. It is false if it is empty.
template <class Raw>
class handle {
public:
    handle() = default;

    // Calls `make` with the arguments and a place for a handle, which `end` will end.
    template <class End, class Make, class... Arguments>
    handle(error *failure, End end, Make make, Arguments... arguments) {
        if (Raw *raw = nullptr; check(make(arguments..., &raw), failure)) raw_.reset(raw, end);
    }

    Raw *get() const noexcept { return raw_.get(); }
    explicit operator bool() const noexcept { return bool(raw_); }

private:
    std::shared_ptr<Raw> raw_;
};

// Where memory comes from.
class provider : public handle<subpool_provider> {
public:
    provider() = default;

    static provider host(error *failure = nullptr) { return {{}, failure, subpool_provider_host}; }

    static provider cuda(uint32_t ordinal = 0, void *context = nullptr, error *failure = nullptr) {
        return {{memory::device}, failure, subpool_provider_cuda, ordinal, context};
    }

    static provider level_zero(void *driver, void *context, const std::vector<void *> &devices,
                               error *failure = nullptr) {
        key first{memory::device, devices.empty() ? 0 : reinterpret_cast<uintptr_t>(devices[0])};
        return {first, failure, subpool_provider_level_zero, driver, context, devices.data(), devices.size()};
    }

    // It sets the table's `struct_size`.
    static provider of(subpool_provider_ops ops, void *user = nullptr, error *failure = nullptr) {
        ops.struct_size = sizeof ops;
        return {{memory::device}, failure, subpool_provider_create, &ops, user};
    }

    // The key of a pool that names none: the host's memory from the host, and else the first device's.
    key usual_key() const noexcept { return usual_key_; }

private:
    template <class Make, class... Arguments>
    provider(key usual, error *failure, Make make, Arguments... arguments)
        : handle(failure, subpool_provider_destroy, make, arguments...), usual_key_(usual) {}

    key usual_key_;
};

// A queue whose work runs in order. Register each queue once, and end its last handle before the queue.
class stream : public handle<subpool_stream> {
public:
    // No stream.
    stream() = default;

    // A `CUstream`, or a Level Zero command list with its device.
    stream(const provider &of, void *native, uint64_t device = 0, error *failure = nullptr)
        : handle(failure, subpool_stream_destroy, subpool_stream_wrap, of.get(), device, native) {}

    // It sets the table's `struct_size`.
    stream(subpool_stream_ops ops, void *user, error *failure = nullptr)
        : handle(failure, subpool_stream_destroy, subpool_stream_create, (ops.struct_size = sizeof ops, &ops), user) {}

    void synchronize(error *failure = nullptr) const { check(subpool_stream_synchronize(get()), failure); }
};

// Managers whose blocks are found and freed together.
class context : public handle<subpool_context> {
public:
    explicit context(const subpool_context_desc *desc = nullptr, error *failure = nullptr)
        : handle(failure, subpool_context_destroy, subpool_context_create, desc) {}

    void free(void *ptr, const stream &after = {}, error *failure = nullptr) const {
        check(subpool_free(get(), ptr, after.get()), failure);
    }

    // The live block that contains `ptr`.
    std::optional<subpool_info> lookup(const void *ptr) const noexcept {
        auto info = detail::blank<subpool_info>();
        return subpool_lookup(get(), ptr, &info) == SUBPOOL_OK ? std::optional(info) : std::nullopt;
    }

    void maintain(error *failure = nullptr) const { check(subpool_context_maintain(get()), failure); }

    void release_when_idle(std::chrono::duration<uint32_t> time, error *failure = nullptr) const {
        check(subpool_context_release_when_idle(get(), time.count()), failure);
    }
};

// A key's sub-pool. Zero takes the default.
struct pool_options {
    subpool::strategy strategy = subpool::strategy::arena;
    pool_flags flags = pool_flags::none;
    size_t smallest_class = 0, largest_pooled = 0;
    uint32_t node = 0;
    // In place of the manager's. The mapping must keep a handle to it.
    const subpool_provider *provider = nullptr;
};

// Zero takes the default.
struct manager_options {
    manager_flags flags = manager_flags::none;
    size_t max_size = 0, headroom = 0, cache_limit = 0, release_threshold = 0, smallest_region = 0;
    std::chrono::milliseconds pending_timeout{0};
    std::string log_path;
    void *tag = nullptr;

    // For every key, unless `mapping` changes it. That may throw, to refuse the key.
    pool_options pool;
    std::function<void(key, pool_options &)> mapping;
    // Returns whether to try again. If it throws, the request fails.
    std::function<bool(key, const subpool_shortage &)> on_shortage;
};

// A block that was live when its manager closed. The strings are empty without `manager_flags::origins`.
struct leak {
    subpool::key key;
    const void *address;
    size_t size;
    std::string name, backtrace;
};

// A sub-pool for each key, under common limits.
class manager {
public:
    manager() = default;

    manager(subpool::context in, const provider &from, const manager_options &options = {}, error *failure = nullptr) {
        auto state = std::make_shared<shared>(std::move(in));
        auto kept = std::make_unique<manager_options>(options);
        subpool_manager_desc desc = describe(*kept);
        desc.provider = from.get();
        if (!check(subpool_manager_create(state->context.get(), &desc, &state->raw), failure)) return;
        // The library calls `release` now.
        (void)kept.release();
        shared_ = std::move(state);
    }

    // In a context of its own.
    explicit manager(const provider &from, const manager_options &options = {}, error *failure = nullptr)
        : manager(subpool::context(), from, options, failure) {}

    subpool_manager *get() const noexcept { return shared_ ? shared_->raw : nullptr; }
    explicit operator bool() const noexcept { return get(); }
    // The manager must not be empty.
    const subpool::context &context() const noexcept { return shared_->context; }

    // As with `operator new`, a size of zero gives a pointer of its own.
    [[nodiscard]] void *allocate(key under, size_t size, size_t align = alignof(std::max_align_t),
                                 const stream &on = {}, error *failure = nullptr) const {
        void *ptr = nullptr;
        check(subpool_allocate(get(), under, size ? size : 1, align, on.get(), &ptr), failure);
        return ptr;
    }

    void free(void *ptr, const stream &after = {}, error *failure = nullptr) const {
        check(subpool_free(shared_ ? context().get() : nullptr, ptr, after.get()), failure);
    }

    void name_block(const void *ptr, const std::string &name, error *failure = nullptr) const {
        check(subpool_manager_name_block(get(), ptr, name.c_str()), failure);
    }

    subpool_stats stats(error *failure = nullptr) const {
        auto stats = detail::blank<subpool_stats>();
        return check(subpool_manager_stats(get(), &stats), failure), stats;
    }

    void trim(size_t keep = 0, error *failure = nullptr) const { check(subpool_manager_trim(get(), keep), failure); }
    void remove(key which, error *failure = nullptr) const { check(subpool_manager_remove(get(), which), failure); }

    void set_max_size(size_t bytes, error *failure = nullptr) const {
        check(subpool_manager_set_max_size(get(), bytes), failure);
    }

    // Waits for pending frees, and lists the live blocks. It must be the last call on any copy, but for `free`.
    std::vector<leak> close(error *failure = nullptr) const {
        std::vector<leak> leaks;
        auto add = [](void *list, const subpool_leak *found) {
            auto text = [](const char *maybe) { return maybe ? maybe : ""; };
            static_cast<std::vector<leak> *>(list)->push_back(
                {key::of(found->key), found->address, found->size, text(found->name), text(found->backtrace)});
        };
        check(subpool_manager_close_with(shared_ ? std::exchange(shared_->raw, nullptr) : nullptr, add, &leaks), failure);
        return leaks;
    }

private:
    struct shared {
        explicit shared(subpool::context in) : context(std::move(in)) {}
        ~shared() { subpool_manager_destroy(raw); }
        subpool::context context;
        subpool_manager *raw = nullptr;
    };

    // Runs the user's code inside a callback, out of which nothing may be thrown.
    template <class Call>
    static subpool_status contain(Call call) noexcept {
#ifdef __cpp_exceptions
        try {
            call();
        } catch (const error &failure) {
            auto code = failure ? subpool_status(failure.status()) : SUBPOOL_UNSUPPORTED;
            return subpool_fail(code, failure.driver_code(), failure.what());
        } catch (const std::exception &failure) {
            return subpool_fail(SUBPOOL_UNSUPPORTED, 0, failure.what());
        } catch (...) {
            return subpool_fail(SUBPOOL_UNSUPPORTED, 0, "a callback has thrown");
        }
#else
        call();
#endif
        return SUBPOOL_OK;
    }

    static subpool_status map(void *user, subpool_key which, subpool_pool_desc *desc) noexcept {
        const auto &options = *static_cast<manager_options *>(user);
        return contain([&] {
            pool_options pool = options.pool;
            if (options.mapping) options.mapping(key::of(which), pool);
            if (pool.provider) desc->provider = pool.provider;
            desc->strategy = uint32_t(pool.strategy), desc->flags = uint32_t(pool.flags), desc->node = pool.node;
            desc->smallest_class = pool.smallest_class, desc->largest_pooled = pool.largest_pooled;
        });
    }

    static bool ask(void *user, subpool_key which, const subpool_shortage *held) noexcept {
        bool retries = false;
        contain([&] { retries = static_cast<manager_options *>(user)->on_shortage(key::of(which), *held); });
        return retries;
    }

    static subpool_manager_desc describe(manager_options &options) {
        auto desc = detail::blank<subpool_manager_desc>();
        desc.flags = uint32_t(options.flags), desc.tag = options.tag;
        desc.max_size = options.max_size, desc.headroom = options.headroom, desc.cache_limit = options.cache_limit;
        desc.release_threshold = options.release_threshold, desc.smallest_region = options.smallest_region;
        desc.pending_timeout_ms = uint64_t(options.pending_timeout.count());
        desc.log_path = options.log_path.empty() ? nullptr : options.log_path.c_str();
        desc.mapping = map, desc.on_shortage = options.on_shortage ? ask : nullptr;
        desc.user = &options, desc.release = [](void *user) { delete static_cast<manager_options *>(user); };
        return desc;
    }

    std::shared_ptr<shared> shared_;
};

// A block that frees itself. All work on it must be done by then.
class block {
public:
    block() = default;
    // Takes over a block of one of the context's managers.
    block(const context &of, void *ptr, size_t size) : ptr_(ptr, freer{of}), size_(size) {}

    void *get() const noexcept { return ptr_.get(); }
    // As it was asked for.
    size_t size() const noexcept { return ptr_ ? size_ : 0; }
    explicit operator bool() const noexcept { return bool(ptr_); }
    [[nodiscard]] void *release() noexcept { return ptr_.release(); }

private:
    struct freer {
        handle<subpool_context> context;
        void operator()(void *ptr) const noexcept { subpool_free(context.get(), ptr, nullptr); }
    };

    std::unique_ptr<void, freer> ptr_{nullptr, freer{}};
    size_t size_ = 0;
};

// One key's sub-pool, or a private pool.
class pool : public handle<subpool_pool> {
public:
    pool() = default;

    // With a manager and a context of its own.
    explicit pool(const provider &from, const manager_options &options = {}, error *failure = nullptr) {
        if (subpool::manager made(from, options, failure); made) *this = pool(made, from.usual_key(), failure);
    }

    pool(subpool::manager of, key which, error *failure = nullptr) : pool(subpool_pool_get, of, which, failure) {}

    static pool make_private(subpool::manager of, key which, error *failure = nullptr) {
        return {subpool_pool_create_private, of, which, failure};
    }

    const subpool::manager &manager() const noexcept { return manager_; }

    // As with `operator new`, a size of zero gives a pointer of its own.
    [[nodiscard]] void *allocate(size_t size, size_t align = alignof(std::max_align_t), const stream &on = {},
                                 error *failure = nullptr) const {
        void *ptr = nullptr;
        check(subpool_pool_allocate(get(), size ? size : 1, align, on.get(), &ptr), failure);
        return ptr;
    }

    [[nodiscard]] block make_block(size_t size, size_t align = alignof(std::max_align_t), error *failure = nullptr) const {
        void *ptr = allocate(size, align, {}, failure);
        return ptr ? block(manager_.context(), ptr, size) : block();
    }

    void free(void *ptr, const stream &after = {}, error *failure = nullptr) const { manager_.free(ptr, after, failure); }

    subpool_stats stats(error *failure = nullptr) const {
        auto stats = detail::blank<subpool_stats>();
        return check(subpool_pool_stats(get(), &stats), failure), stats;
    }

    void sleep(bool keep_contents = true, error *failure = nullptr) const {
        check(subpool_pool_sleep(get(), keep_contents), failure);
    }
    void wake(error *failure = nullptr) const { check(subpool_pool_wake(get()), failure); }

    // While the result lives, this private pool serves its key on `from`, or else on this thread.
    [[nodiscard]] handle<subpool_route> route(const stream &from = {}, error *failure = nullptr) const {
        return {failure, subpool_route_end, subpool_route_begin, get(), from.get()};
    }
    [[nodiscard]] handle<subpool_route> capture(const stream &from, error *failure = nullptr) const {
        return {failure, subpool_route_end, subpool_route_capture, get(), from.get()};
    }

private:
    pool(decltype(subpool_pool_get) *make, const subpool::manager &of, subpool_key which, error *failure)
        : handle(failure, subpool_pool_destroy, make, of.get(), which), manager_(of) {}

    subpool::manager manager_;
};

// A block at a fixed address, which gets its memory a range at a time.
class growable : public handle<subpool_growable> {
public:
    growable() = default;
    growable(const pool &in, size_t capacity, error *failure = nullptr)
        : handle(failure, subpool_growable_destroy, subpool_growable_create, in.get(), capacity) {}

    void *data() const noexcept {
        void *ptr = nullptr;
        return subpool_growable_get(get(), &ptr, nullptr), ptr;
    }

    void commit(size_t offset, size_t size, const stream &on = {}, error *failure = nullptr) {
        check(subpool_growable_commit(get(), offset, size, on.get()), failure);
    }
    void decommit(size_t offset, size_t size, const stream &after = {}, error *failure = nullptr) {
        check(subpool_growable_decommit(get(), offset, size, after.get()), failure);
    }
};

namespace detail {

inline void *allocate_or_throw(const pool &from, size_t size, size_t align) {
    void *ptr = nullptr;
    subpool_status code = subpool_pool_allocate(from.get(), size ? size : 1, align, nullptr, &ptr);
    if (code != SUBPOOL_OK) raise(bad_alloc(error::last(code)));
    return ptr;
}

// The caller is a destructor, and a wrong pointer changes nothing.
inline void free_quietly(const pool &to, void *ptr) noexcept { subpool_free(to.manager().context().get(), ptr, nullptr); }

}  // namespace detail

// For `std::pmr`. The CPU must be able to touch the pool's memory.
class memory_resource final : public std::pmr::memory_resource {
public:
    explicit memory_resource(subpool::pool from) : pool_(std::move(from)) {}
    const subpool::pool &pool() const noexcept { return pool_; }

private:
    void *do_allocate(size_t size, size_t align) override { return detail::allocate_or_throw(pool_, size, align); }
    void do_deallocate(void *ptr, size_t, size_t) override { detail::free_quietly(pool_, ptr); }
    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override { return this == &other; }

    subpool::pool pool_;
};

// For the containers. It keeps its pool alive, and the CPU must be able to touch that pool's memory.
template <class T>
class allocator {
public:
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    allocator(subpool::pool from) noexcept : pool_(std::move(from)) {}
    // A container goes on using an allocator that it has moved from, so a move is a copy.
    allocator(const allocator &) = default;
    allocator &operator=(const allocator &) = default;
    template <class Other>
    allocator(const allocator<Other> &other) noexcept : pool_(other.pool()) {}

    [[nodiscard]] T *allocate(size_t count) const {
        if (count > std::numeric_limits<size_t>::max() / sizeof(T)) detail::raise(std::bad_array_new_length());
        return static_cast<T *>(detail::allocate_or_throw(pool_, count * sizeof(T), alignof(T)));
    }
    void deallocate(T *ptr, size_t) const noexcept { detail::free_quietly(pool_, ptr); }

    const subpool::pool &pool() const noexcept { return pool_; }

    template <class Other>
    bool operator==(const allocator<Other> &other) const noexcept {
        return pool_.get() == other.pool().get();
    }
    template <class Other>
    bool operator!=(const allocator<Other> &other) const noexcept {
        return !(*this == other);
    }

private:
    subpool::pool pool_;
};

}  // namespace subpool

#endif
