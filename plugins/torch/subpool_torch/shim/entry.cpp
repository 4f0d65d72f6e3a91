// What Python calls. Each function returns null, or the text of an error, which lasts until the thread's next.

#include "allocator.h"

using namespace subpool_torch;

namespace {

template <class Call>
const char *attempt(Call call) {
    static thread_local std::string message;
    try {
        call(Allocator::instance());
        return nullptr;
    } catch (const c10::Error &error) {
        message = error.what_without_backtrace();
    } catch (const std::exception &error) {
        message = error.what();
    }
    return message.c_str();
}

std::set<Manager *> managers(Allocator &allocator) {
    std::set<Manager *> found;
    if (allocator.shared) found.insert(allocator.shared.get());
    allocator.each_used([&](const Locked &device) { found.insert(device->manager.get()); });
    return found;
}

// Changes the pool `id`, or every pool that can sleep if that is null.
void set_asleep(Allocator &allocator, const PoolId *id, bool is_asleep, bool keeps_contents) {
    bool is_found = !id;
    allocator.each_used([&](const Locked &device) {
        TORCH_CHECK(!device->pools.is_capturing(), "subpool: a graph is being captured");
        device->synchronize();
        for (const auto &[other, pool] : device->pools.all()) {
            if (id ? other != *id : !pool->has_pages) continue;
            subpool_pool *handle = pool->handle.get();
            check(is_asleep ? subpool_pool_sleep(handle, keeps_contents) : subpool_pool_wake(handle));
            pool->is_asleep = is_asleep, is_found = true;
        }
    });
    TORCH_CHECK(is_found, "subpool: there is no memory pool (", id->first, ", ", id->second, ")");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// There is no maximum size if that is zero, and no log if that is null.
const char *subpool_torch_start(size_t max_size, const char *log) {
    return attempt([&](Allocator &ours) {
        TORCH_CHECK(!get()->initialized(), "subpool: CUDA is already in use; call enable() before any CUDA tensor");
        ours.shared = max_size || log ? std::make_shared<Manager>(max_size, log) : nullptr;
        allocator = &ours;
        c10::SetAllocator(c10::kCUDA, &ours);
    });
}

// In the order of `_COUNTERS` in Python.
const char *subpool_torch_counters(size_t *sums) {
    return attempt([&](Allocator &allocator) {
        allocator.each_used([&](const Locked &device) {
            const Stat &requested = device->books.stats.requested_bytes[0];
            sums[0] += requested.current, sums[1] += requested.peak;
        });
        for (Manager *manager : managers(allocator)) {
            subpool_stats stats = manager->stats();
            size_t *sum = sums + 2;
            for (size_t value : {stats.used, stats.pending, stats.reserved, stats.peak_reserved,
                                 stats.provider_allocations, stats.pages_moved, stats.asleep})
                *sum++ += value;
        }
    });
}

const char *subpool_torch_trim(size_t keep) {
    return attempt([&](Allocator &allocator) {
        std::set<Manager *> all = managers(allocator);
        for (Manager *manager : all) {
            size_t elsewhere = 0;
            for (Manager *other : all) elsewhere += other == manager ? 0 : other->stats().reserved;
            check(subpool_manager_trim(manager->get(), keep - std::min(keep, elsewhere)));
        }
    });
}

const char *subpool_torch_maintain() {
    return attempt([](Allocator &) { check(subpool_context_maintain(context())); });
}

const char *subpool_torch_flush_log() {
    return attempt([](Allocator &allocator) {
        if (allocator.shared) check(subpool_manager_trim(allocator.shared->get(), SIZE_MAX));
    });
}

const char *subpool_torch_sleep(const PoolId *id, bool keeps_contents) {
    return attempt([&](Allocator &allocator) { set_asleep(allocator, id, true, keeps_contents); });
}

const char *subpool_torch_wake(const PoolId *id) {
    return attempt([&](Allocator &allocator) { set_asleep(allocator, id, false, false); });
}
}
#pragma GCC visibility pop
