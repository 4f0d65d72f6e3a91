// Saving and restoring which blocks of a private pool are live, for the graph trees of `torch.compile`.

#pragma once

#include "device.h"

namespace subpool_torch {

class Checkpoint : public AllocatorState {
public:
    Checkpoint(Device &device, PoolId id) : pool_(id) {
        for (const auto &[key, part] : settled(device).parts)
            parts_[part] = own(subpool_checkpoint_destroy, subpool_checkpoint_create, part->handle.get());
        for (const auto &[address, block] : device.blocks_in(id))
            blocks_[reinterpret_cast<void *>(address)] = {block->requested, block->size, block->part, nullptr};
    }

    // PyTorch takes all the blocks that were live as freed, and all of the checkpoint's as new.
    CheckpointDelta restore(Device &device, const Stack &stack, c10::DeleterFnPtr deleter) const {
        CheckpointDelta delta;
        device.pools.get(pool_);
        for (const auto &[address, block] : device.blocks_in(pool_))
            device.free(delta.ptrs_freed.emplace_back(reinterpret_cast<void *>(address)), stack);
        settled(device);
        for (const auto &[part, layout] : parts_)
            check(subpool_checkpoint_restore(part->handle.get(), layout.get(), nullptr, nullptr));
        for (auto [ptr, block] : blocks_) {
            block.stack = stack;
            device.books.add(ptr, std::move(block), stack);
            delta.dataptrs_allocd.emplace_back(ptr, ptr, deleter, c10::Device(c10::kCUDA, device.index));
        }
        return delta;
    }

private:
    // The pool, once none of its freed blocks waits for another stream.
    Pool &settled(Device &device) const {
        auto is_waiting = [&](const auto &entry) { return entry.second.is_freed && entry.second.part->pool == pool_; };
        if (std::ranges::any_of(device.books.blocks(), is_waiting)) device.collect_recorded(true);
        TORCH_CHECK(std::ranges::none_of(device.books.blocks(), is_waiting),
                    "subpool: a block of the pool waits for a capture to end");
        return device.pools.get(pool_);
    }

    const PoolId pool_;
    std::map<std::shared_ptr<Part>, std::shared_ptr<subpool_checkpoint>> parts_;
    std::map<void *, Block> blocks_;
};

}  // namespace subpool_torch
