// Allocating and freeing on one device.

#pragma once

#include "books.h"

namespace subpool_torch {

using namespace c10::cuda::CUDACachingAllocator;

// What PyTorch aligns every block to, and rounds its size to.
constexpr size_t ALIGN = 512;

struct Checkpoint : AllocatorState {
    PoolId pool;
    std::shared_ptr<subpool_checkpoint> handle;
    // The requested and the rounded size, and the stream, by address.
    std::map<size_t, std::tuple<size_t, size_t, Streams::Ref>> blocks;
};

// Whoever uses one holds its mutex. That is recursive, as making room can free tensors.
class Device {
public:
    Device(c10::DeviceIndex index, std::shared_ptr<Manager> shared)
        : index(index),
          manager(shared ? shared : std::make_shared<Manager>(0, nullptr)),
          pools(index, *manager),
          books(index, *manager, pools) {
        set_fraction(CUDAAllocatorConfig::per_process_memory_fraction());
    }

    const c10::DeviceIndex index;
    const std::shared_ptr<Manager> manager;
    std::recursive_mutex mutex;
    Pools pools;
    Books books;

    double fraction() const { return fraction_; }

    void set_fraction(double fraction) {
        TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction, ". Please set within [0, 1].");
        manager->set_share(index, fraction < 1 ? size_t(fraction * memory_info().second) : SIZE_MAX);
        fraction_ = fraction;
    }

    // The device's free bytes, and all of them.
    std::pair<size_t, size_t> memory_info() const {
        c10::cuda::CUDAGuard guard(index);
        std::pair<size_t, size_t> info;
        C10_CUDA_CHECK(cudaMemGetInfo(&info.first, &info.second));
        return info;
    }

    // Null if memory is short, and `subpool_last_error` then says why.
    void *allocate(size_t requested, const Streams::Ref &stream, const Stack &stack, bool traces_stack) {
        Block block{requested, 0, pools.for_stream(stream->native), {stream}, stack, nullptr};
        manager->enforce_limit();
        void *ptr = place(block);
        if (!ptr) ptr = make_room_and_place(block);
        if (!ptr) return nullptr;
        int64_t size = block.size;
        books.add(ptr, std::move(block), traces_stack ? stack : nullptr);
        report(ptr, size);
        return ptr;
    }

    void free(void *ptr, const Stack &stack) {
        Block block = books.remove(ptr, stack);
        block.exported.reset();
        c10::SmallVector<const subpool_stream *, 2> handles;
        for (const auto &stream : block.streams) handles.push_back(stream->handle.get());
        subpool_status status = handles.size() == 1
                                    ? subpool_free(context(), ptr, handles[0])
                                    : subpool_free_after_streams(context(), ptr, handles.data(), handles.size());
        // The block is freed all the same, and the caller is a destructor.
        if (status && subpool_last_driver_code() != cudaErrorCudartUnloading)
            TORCH_WARN("subpool: ", subpool_last_error());
        for (auto &stream : block.streams) streams().release(std::move(stream));
        books.follow_segments(stack);
        report(ptr, -int64_t(block.size));
    }

    // Completes the pending frees, unless a capture forbids that.
    void synchronize() {
        if (pools.is_capturing()) return;
        books.stats.num_sync_all_streams++;
        streams().synchronize(index);
    }

    void empty_cache(const Stack &stack) {
        if (manager->stats().pending > 0) synchronize();
        check(subpool_manager_trim(manager->get(), 0));
        books.follow_segments(stack);
    }

    std::shared_ptr<Checkpoint> checkpoint(PoolId id) {
        auto saved = std::make_shared<Checkpoint>();
        saved->pool = id;
        saved->handle = own(subpool_checkpoint_destroy, subpool_checkpoint_create, pools.get(id)->handle.get());
        for (const auto &[address, block] : blocks_in(id))
            saved->blocks[address] = {block->requested, block->size, block->streams[0]};
        return saved;
    }

    // Returns the blocks that were live. PyTorch takes all of those as freed, and all of the checkpoint's as new.
    std::vector<void *> restore(const Checkpoint &saved, const Stack &stack) {
        const auto &pool = pools.get(saved.pool);
        auto restore = [&] {
            return subpool_checkpoint_restore(pool->handle.get(), saved.handle.get(), nullptr, nullptr);
        };
        // A block that waits for another stream can be in the way.
        if (restore() != SUBPOOL_OK) synchronize(), check(restore());
        std::vector<void *> freed;
        for (const auto &[address, block] : blocks_in(saved.pool))
            books.remove(freed.emplace_back(reinterpret_cast<void *>(address)), stack);
        for (const auto &[address, facts] : saved.blocks) {
            const auto &[requested, size, stream] = facts;
            books.add(reinterpret_cast<void *>(address), {requested, size, pool, {stream}, stack, nullptr}, stack);
        }
        return freed;
    }

    std::map<size_t, const Block *> blocks_in(PoolId id) const {
        std::map<size_t, const Block *> found;
        for (const auto &[address, block] : books.blocks()) {
            if (block.pool->id == id) found[address] = &block;
        }
        return found;
    }

private:
    void *place(Block &block) {
        size_t step = block.pool->takes_whole_pages ? PAGE : ALIGN;
        block.size = (block.requested + step - 1) / step * step;
        void *ptr = nullptr;
        subpool_status status =
            subpool_pool_allocate(block.pool->handle.get(), step == PAGE ? block.size : block.requested, ALIGN,
                                  block.streams[0]->handle.get(), &ptr);
        if (!is_shortage(status)) check(status);
        return ptr;
    }

    void *make_room_and_place(Block &block) {
        books.stats.num_alloc_retries++;
        // These free the tensors that other processes have finished with.
        for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
            c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
        synchronize();
        void *ptr = place(block);
        if (block.pool->number != 0) return ptr;
        for (const auto &[id, pool] : pools.all()) {
            if (!ptr && pool->lends_on_shortage) block.pool = pool, ptr = place(block);
        }
        return ptr;
    }

    // Tells the profiler.
    void report(void *ptr, int64_t change) {
        if (!c10::memoryProfilingEnabled()) return;
        books.refresh();
        c10::reportMemoryUsageToProfiler(ptr, change, books.stats.allocated_bytes[0].current,
                                         books.stats.reserved_bytes[0].current, {c10::kCUDA, index});
    }

    double fraction_ = 1;
};

}  // namespace subpool_torch
