// What Python calls. Each function returns null, or the text of an error, which lasts until the thread's next.

#include "allocator.h"
#include "pinned.h"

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
    if (allocator.shared()) found.insert(allocator.shared());
    allocator.each_used([&](const Locked &device) { found.insert(device->manager.get()); });
    return found;
}

// Waits for the devices that are `wanted`, and lets the library release whatever is not live on them.
template <class Wanted>
std::list<Idle> hand_over(Allocator &allocator, Wanted wanted) {
    collect_sent_tensors();
    std::list<Idle> all = allocator.wait_for(wanted);
    for (Idle &idle : all) idle.hand_over(), idle.release_dead_pools(DEFAULT_POOL);
    return all;
}

bool refuse_capture(Device &device) {
    TORCH_CHECK(!device.pools.is_capturing(), "subpool: a graph is being captured");
    return true;
}

// Calls `change` with the pool `id` on each device that has it, or with every pool that can sleep if that is null.
template <class Change>
void change_pools(std::list<Idle> devices, const PoolId *id, Change change) {
    bool is_found = !id;
    for (Idle &idle : devices) {
        for (auto &[other, pool] : idle.device.pools.all()) {
            if (id ? other == *id : !pool.source) change(idle, pool), is_found = true;
        }
    }
    TORCH_CHECK(is_found, "subpool: there is no memory pool (", id->first, ", ", id->second, ")");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char *subpool_torch_start(const Options *options) {
    return attempt([&](Allocator &allocator) {
        allocator.install(*options);
        Pinned::instance().install(options->replaces_pinned);
    });
}

// The text lasts until the thread's next such call.
const char *subpool_torch_last_settings(const char **settings) {
    static thread_local std::string text;
    return attempt([&](Allocator &) { *settings = (text = c10::CachingAllocator::getAllocatorSettings()).c_str(); });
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
        auto idle = hand_over(allocator, [](Device &) { return true; });
        std::set<Manager *> all = managers(allocator);
        for (Manager *manager : all) {
            size_t elsewhere = 0;
            for (Manager *other : all) elsewhere += other == manager ? 0 : other->stats().reserved;
            check(subpool_manager_trim(manager->get(), keep - std::min(keep, elsewhere)));
        }
    });
}

const char *subpool_torch_maintain() {
    return attempt([](Allocator &allocator) {
        // A graph may have a freed address in it.
        auto all = hand_over(allocator, [](Device &device) { return !device.pools.has_graphs(); });
        auto set_thresholds = [&](size_t bytes) {
            for (Idle &idle : all) subpool_manager_set_release_threshold(idle.device.manager->get(), bytes);
        };
        set_thresholds(0);
        subpool_status status = subpool_context_maintain(context());
        set_thresholds(SIZE_MAX);
        check(status);
    });
}

const char *subpool_torch_release_if_idle() {
    return attempt([](Allocator &allocator) { allocator.release_if_idle(); });
}

const char *subpool_torch_flush_log() {
    return attempt([](Allocator &allocator) {
        if (allocator.shared() && !is_forked) check(subpool_manager_flush_log(allocator.shared()->get()));
    });
}

// On the current device and stream.
const char *subpool_torch_growable_begin(size_t capacity, Growable **block, void **ptr) {
    return attempt([&](Allocator &allocator) {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        Locked device = allocator.at(stream.device_index());
        refuse_capture(*device);
        TORCH_CHECK(!device->pools.get(DEFAULT_POOL).is_asleep, "subpool: the pool is asleep; wake it first");
        *ptr = (*block = new Growable(*device, capacity, stream))->ptr;
    });
}

const char *subpool_torch_growable_commit(Growable *block, size_t offset, size_t size) {
    return attempt([&](Allocator &allocator) {
        refuse_capture(*allocator.at(block->index));
        allocator.commit(*block, offset, size);
    });
}

const char *subpool_torch_growable_decommit(Growable *block, size_t offset, size_t size) {
    return attempt([&](Allocator &allocator) {
        Locked device = allocator.at(block->index);
        refuse_capture(*device), block->decommit(*device, offset, size);
    });
}

const char *subpool_torch_growable_committed(Growable *block, size_t *size) {
    return attempt([&](Allocator &allocator) { *size = (allocator.at(block->index), block->committed); });
}

const char *subpool_torch_growable_end(Growable *block) {
    return attempt([&](Allocator &allocator) {
        if (is_forked) return;
        Locked device = allocator.at(block->index);
        block->end(*device), delete block;
    });
}

const char *subpool_torch_sleep(const PoolId *id, bool keeps_contents) {
    return attempt([&](Allocator &allocator) {
        std::list<Idle> all = hand_over(allocator, refuse_capture);
        if (!id) std::ranges::for_each(all, &Idle::empty_cache);
        change_pools(std::move(all), id, [&](Idle &idle, Pool &pool) { idle.sleep(pool, keeps_contents); });
    });
}

const char *subpool_torch_wake(const PoolId *id) {
    return attempt([&](Allocator &allocator) {
        auto wake = [](Idle &idle, Pool &pool) { idle.wake(pool); };
        try {
            change_pools(allocator.wait_for(refuse_capture), id, wake);
        } catch (const c10::Error &) {
            // Only a shortage may take freed memory from its stream.
            change_pools(hand_over(allocator, refuse_capture), id, wake);
        }
    });
}
}
#pragma GCC visibility pop
