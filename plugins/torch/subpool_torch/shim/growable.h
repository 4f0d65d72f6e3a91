// A growable block in a device's own pool.

#pragma once

#include "device.h"

namespace subpool_torch {

// Its calls are in the order of one stream, and are made with its device locked. What it decommits goes to nobody
// else before a fence for the whole device, so it needs no `record_stream`.
class Growable {
public:
    Growable(Device &device, size_t capacity, cudaStream_t stream)
        : index(device.index),
          stream(stream),
          capacity_(capacity),
          part_(device.pools.part(device.pools.get(DEFAULT_POOL), stream, Memory::PAGES)),
          block_(own(subpool_growable_destroy, subpool_growable_create, part_->handle.get(), capacity)) {
        check(subpool_growable_get(block_.get(), &ptr, nullptr));
        device.books.add_growth(ptr, part_, nullptr);
        part_->blocks++;
    }

    const c10::DeviceIndex index;
    const cudaStream_t stream;
    void *ptr = nullptr;
    size_t committed = 0;

    // Returns false if memory is short, and `subpool_last_error` then says why.
    bool commit(Device &device, size_t offset, size_t size) {
        subpool_status status = subpool_growable_commit(block_.get(), offset, size, part_->order.get());
        if (is_shortage(status)) return false;
        return check(status), count(device), true;
    }

    void decommit(Device &device, size_t offset, size_t size) {
        check(subpool_growable_decommit(block_.get(), offset, size, part_->order.get()));
        count(device), device.note_cache();
    }

    void end(Device &device) {
        decommit(device, 0, (capacity_ + UNIT - 1) / UNIT * UNIT);
        block_.reset(), part_->blocks--;
    }

private:
    static constexpr size_t UNIT = 4096;

    void count(Device &device) {
        size_t before = committed;
        check(subpool_growable_get(block_.get(), nullptr, &committed));
        device.books.count_committed(before, committed);
    }

    const size_t capacity_;
    const std::shared_ptr<Part> part_;
    std::shared_ptr<subpool_growable> block_;
};

}  // namespace subpool_torch
