// An adapter's whole USM layer. The "driver" here is the C library; for Level Zero or CUDA, replace the
// callbacks by subpool_provider_level_zero or subpool_provider_cuda.

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>

#include <subpool.h>

namespace usm {

inline void check(subpool_status status) {
    if (status != SUBPOOL_OK) throw std::runtime_error(subpool_last_error());
}

template <class T> using Handle = std::unique_ptr<T, void (*)(T *)>;

template <class T, class Create, class... Arguments>
Handle<T> make(Create create, void (*destroy)(T *), Arguments... arguments) {
    T *handle = nullptr;
    check(create(arguments..., &handle));
    return {handle, destroy};
}

inline Handle<subpool_provider> driver() {
    subpool_provider_ops ops{};
    ops.struct_size = sizeof ops;
    ops.allocate = [](void *, subpool_key, size_t size, size_t align, void **region) {
        *region = std::aligned_alloc(align, size);
        return *region ? SUBPOOL_OK : SUBPOOL_OUT_OF_MEMORY;
    };
    ops.free = [](void *, subpool_key, void *region, size_t) {
        std::free(region);
        return SUBPOOL_OK;
    };
    return make(subpool_provider_create, subpool_provider_destroy, &ops, nullptr);
}

// What urUSMPoolCreate gives. It serves every device and memory type.
class Pool {
  public:
    Pool(const subpool_context *context, const subpool_provider *provider, size_t max_size = 0)
        : manager(nullptr, subpool_manager_destroy) {
        subpool_manager_desc desc{};
        desc.struct_size = sizeof desc;
        desc.provider = provider;
        desc.flags = SUBPOOL_REQUESTED_SIZES;
        desc.max_size = max_size;
        desc.tag = this;
        manager = make(subpool_manager_create, subpool_manager_destroy, context, &desc);
    }
    Pool(Pool &&) = delete;

    void *allocate(uint32_t type, uint64_t device, size_t size, size_t align = 8, bool read_only = false) {
        void *ptr = nullptr;
        check(subpool_allocate(manager.get(), subpool_usm_key(type, device, read_only), size, align, nullptr, &ptr));
        return ptr;
    }

  private:
    Handle<subpool_manager> manager;
};

class Context {
    static constexpr subpool_context_desc desc{sizeof(subpool_context_desc), SUBPOOL_USM_FROM_ENVIRONMENT, nullptr, 0};
    Handle<subpool_context> context = make(subpool_context_create, subpool_context_destroy, &desc);
    Handle<subpool_provider> provider = driver();

  public:
    Pool default_pool{context.get(), provider.get()};

    Pool new_pool(size_t max_size) { return {context.get(), provider.get(), max_size}; }

    void free(void *ptr) { check(subpool_free(context.get(), ptr, nullptr)); }

    // What urUSMGetMemAllocInfo needs: the base, size, type, device and pool of any pointer.
    std::optional<subpool_info> query(const void *ptr) const {
        subpool_info info{};
        info.struct_size = sizeof info;
        if (subpool_lookup(context.get(), ptr, &info) != SUBPOOL_OK) return std::nullopt;
        return info;
    }
};

} // namespace usm

int main() {
    usm::Context context;
    usm::Pool pool = context.new_pool(1 << 20);

    auto *host = static_cast<char *>(context.default_pool.allocate(SUBPOOL_MEMORY_HOST, 0, 100));
    auto *device = static_cast<char *>(pool.allocate(SUBPOOL_MEMORY_DEVICE, 7, 1000, 256));
    std::memset(host, 1, 100);

    subpool_info info = context.query(device + 999).value();
    assert(info.base == device && info.requested_size == 1000 && info.tag == &pool);
    assert(info.key.memory_type == SUBPOOL_MEMORY_DEVICE && info.key.device == 7);
    assert(context.query(host)->tag == &context.default_pool && !context.query(&info));

    try {
        pool.allocate(SUBPOOL_MEMORY_SHARED, 7, 2 << 20);
        return 1;
    } catch (const std::runtime_error &error) {
        std::printf("As expected: %s\n", error.what());
    }
    context.free(host);
    context.free(device);
    assert(!context.query(device));
}
