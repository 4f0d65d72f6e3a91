// The C++ header, as a program uses it. It also builds without exceptions.

#include <cassert>
#include <cstring>
#include <list>
#include <stdexcept>

#include <subpool.hpp>

using namespace subpool;

constexpr size_t MIB = 1 << 20;

static_assert(!std::is_assignable_v<decltype(manager_options::flags) &, pool_flags>);
static_assert(!std::is_assignable_v<decltype(manager_options::flags) &, decltype(SUBPOOL_POOL_REGIONS)>);
static_assert(!std::is_copy_constructible_v<block> && std::is_nothrow_move_constructible_v<block>);

bool has(const std::string &text, const char *part) { return text.find(part) != std::string::npos; }

pool with_max_size(size_t bytes) {
    manager_options options;
    options.max_size = bytes;
    return pool(provider::host(), options);
}

void errors_as_values() {
    pool small = with_max_size(MIB);
    error failure;
    assert(!small.allocate(2 * MIB, 8, {}, &failure) && failure.status() == status::limit_exceeded);
    assert(failure.cause() == cause::limit && failure.shortage()->size == 2 * MIB && has(failure.what(), "maximum size"));
    assert(small.make_block(8, 8, &failure) && !failure);
    small.free(&failure, {}, &failure);
    assert(failure.status() == status::invalid_pointer && !failure.cause());

    manager_options options;
    options.log_path = "/no/such/folder/log.csv";
    pool none(provider::host(), options, &failure);
    assert(!none && failure.status() == status::io_failed);
    assert(!none.make_block(8, 8, &failure) && failure.status() == status::invalid_argument);
}

void a_size_of_zero_gives_a_pointer_of_its_own() {
    pool host(provider::host());
    memory_resource resource(host);
    void *first = resource.allocate(0), *second = resource.allocate(0, 4096);
    assert(first && second && first != second && reinterpret_cast<size_t>(second) % 4096 == 0);
    resource.deallocate(first, 0), resource.deallocate(second, 0, 4096);
    assert(host.stats().used == 0 && host.stats().allocations == 2);
}

void blocks_and_containers_outlive_their_pools_handles() {
    block lone = pool(provider::host()).make_block(100);
    std::memset(lone.get(), 1, lone.size());
    std::list<int, allocator<int>> first({1, 2, 3}, pool(provider::host())), second(pool{provider::host()});
    assert(first.get_allocator() != second.get_allocator());
    second = std::move(first);
    first.push_back(4);
    assert(second.size() == 3 && second.get_allocator().pool().stats().allocations == 4);
}

// Its name is in the backtrace.
extern "C" void *forgetful_function(const pool &from) { return from.allocate(300); }

void close_lists_leaks_with_their_origins() {
    manager_options options;
    options.flags = manager_flags::origins | manager_flags::may_sleep;
    pool tracked(provider::host(), options);
    void *ptr = forgetful_function(tracked);
    tracked.free(tracked.allocate(8));
    tracked.manager().name_block(ptr, "weights");
    tracked.sleep(), tracked.wake();
    std::vector<leak> leaks = tracked.manager().close();
    assert(leaks.size() == 1 && leaks[0].address == ptr && leaks[0].name == "weights");
    assert(has(leaks[0].backtrace, "forgetful_function"));
    tracked.free(ptr);
}

void private_pools_and_growable_blocks() {
    manager owner(provider::host());
    pool own = pool::make_private(owner, {});
    auto route = own.route();
    void *routed = owner.allocate({}, 100);
    route = {};
    block usual(owner.context(), owner.allocate({}, 100), 100);
    assert(own.stats().allocations == 1 && owner.stats().allocations == 2);
    owner.free(routed);

    growable cache(pool(owner, {}), 1024 * MIB);
    cache.commit(1000 * MIB, MIB);
    static_cast<char *>(cache.data())[1000 * MIB] = 1;
    cache.decommit(0, 1024 * MIB);
}

#ifdef __cpp_exceptions
template <class Exception, class Call>
Exception thrown_by(Call call) {
    try {
        call();
    } catch (const Exception &exception) {
        return exception;
    }
    std::abort();
}

void errors_as_exceptions() {
    pool small = with_max_size(MIB);
    assert(thrown_by<error>([&] { (void)small.allocate(8, 3); }).status() == status::invalid_alignment);
    assert(thrown_by<bad_alloc>([&] { (void)memory_resource(small).allocate(2 * MIB); }).failure().cause() == cause::limit);
    thrown_by<std::bad_array_new_length>([&] { (void)allocator<int>(small).allocate(SIZE_MAX / 2); });
}

void callbacks_may_throw() {
    block spill;
    manager_options options;
    options.max_size = 4 * MIB;
    options.mapping = [](key which, pool_options &pool) {
        if (which.device > 1) throw std::out_of_range("no such device");
        pool.strategy = strategy::direct;
    };
    options.on_shortage = [&](key, const subpool_shortage &) { return std::exchange(spill, {}) ? true : throw 1; };
    manager owner(provider::host(), options);
    assert(has(thrown_by<error>([&] { pool(owner, {memory::device, 2}); }).what(), "no such device"));
    pool direct(owner, {});
    spill = direct.make_block(3 * MIB);
    block second = direct.make_block(3 * MIB);
    assert(!spill && thrown_by<error>([&] { (void)direct.make_block(3 * MIB); }).cause() == cause::limit);
}
#endif

int main() {
    errors_as_values();
    a_size_of_zero_gives_a_pointer_of_its_own();
    blocks_and_containers_outlive_their_pools_handles();
    close_lists_leaks_with_their_origins();
    private_pools_and_growable_blocks();
#ifdef __cpp_exceptions
    errors_as_exceptions();
    callbacks_may_throw();
#endif
    std::puts("The C++ client passed.");
}
