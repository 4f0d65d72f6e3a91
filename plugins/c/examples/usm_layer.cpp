// An adapter's whole USM layer. The "driver" here is the C library; for Level Zero or CUDA, replace the
// callbacks by subpool::provider::level_zero or subpool::provider::cuda.

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <subpool.hpp>

namespace usm {

inline subpool::provider driver() {
    subpool_provider_ops ops{};
    ops.allocate = [](void *, subpool_key, size_t size, size_t align, void **region) {
        *region = std::aligned_alloc(align, size);
        return *region ? SUBPOOL_OK : SUBPOOL_OUT_OF_MEMORY;
    };
    ops.free = [](void *, subpool_key, void *region, size_t) {
        std::free(region);
        return SUBPOOL_OK;
    };
    return subpool::provider::of(ops);
}

// What urUSMPoolCreate gives. It serves every device and memory type.
class Pool {
  public:
    Pool(const subpool::context &context, const subpool::provider &provider, size_t max_size = 0) {
        subpool::manager_options options;
        options.flags = subpool::manager_flags::requested_sizes;
        options.max_size = max_size;
        options.tag = this;
        manager = subpool::manager(context, provider, options);
    }
    Pool(Pool &&) = delete;

    void *allocate(subpool::memory type, uint64_t device, size_t size, size_t align = 8, bool read_only = false) {
        return manager.allocate(subpool::key::of(subpool_usm_key(uint32_t(type), device, read_only)), size, align);
    }

  private:
    subpool::manager manager;
};

class Context {
    static constexpr subpool_context_desc desc{sizeof(subpool_context_desc), SUBPOOL_USM_FROM_ENVIRONMENT, nullptr, 0};
    subpool::context context{&desc};
    subpool::provider provider = driver();

  public:
    Pool default_pool{context, provider};

    Pool new_pool(size_t max_size) { return {context, provider, max_size}; }

    void free(void *ptr) { context.free(ptr); }

    // What urUSMGetMemAllocInfo needs: the base, size, type, device and pool of any pointer.
    std::optional<subpool_info> query(const void *ptr) const { return context.lookup(ptr); }
};

} // namespace usm

int main() {
    usm::Context context;
    usm::Pool pool = context.new_pool(1 << 20);

    auto *host = static_cast<char *>(context.default_pool.allocate(subpool::memory::host, 0, 100));
    auto *device = static_cast<char *>(pool.allocate(subpool::memory::device, 7, 1000, 256));
    std::memset(host, 1, 100);

    subpool_info info = context.query(device + 999).value();
    assert(info.base == device && info.requested_size == 1000 && info.tag == &pool);
    assert(info.key.memory_type == SUBPOOL_MEMORY_DEVICE && info.key.device == 7);
    assert(context.query(host)->tag == &context.default_pool && !context.query(&info));

    try {
        pool.allocate(subpool::memory::shared, 7, 2 << 20);
        return 1;
    } catch (const subpool::error &error) {
        std::printf("As expected: %s\n", error.what());
    }
    context.free(host);
    context.free(device);
    assert(!context.query(device));
}
