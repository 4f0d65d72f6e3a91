// A SYCL program that knows nothing of subpool. It has no kernels, so g++ builds it.
//
//   program observe       prints what it can see of its memory, which no pool should change
//   program pool          does the same for a memory pool, which needs a driver that has queues
//   program idle BYTES    frees 1 GiB of host memory in blocks of that size, and waits for it to leave

#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>
#include <thread>
#include <vector>

#include <level_zero/ze_api.h>
#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/ext/oneapi/experimental/async_alloc/async_alloc.hpp>
#include <sycl/ext/oneapi/experimental/async_alloc/memory_pool.hpp>
#include <sycl/sycl.hpp>

namespace {

namespace pools = sycl::ext::oneapi::experimental;
using Kind = sycl::usm::alloc;

constexpr size_t MIB = 1 << 20;
constexpr auto LEVEL_ZERO = sycl::backend::ext_oneapi_level_zero;
constexpr std::pair<const char *, Kind> KINDS[] = {{"host", Kind::host}, {"device", Kind::device}, {"shared", Kind::shared}};

struct Program {
    sycl::device device{sycl::gpu_selector_v};
    sycl::context context{device};

    char *allocate(size_t size, Kind kind, size_t align = 0) const {
        return static_cast<char *>(sycl::aligned_alloc(align, size, device, context, kind));
    }

    // The driver's allocation that holds `ptr`, or nothing.
    std::pair<void *, size_t> range_of(const void *ptr) const {
        static auto ask = reinterpret_cast<decltype(&zeMemGetAddressRange)>(
            dlsym(dlopen("libze_loader.so.1", RTLD_LAZY | RTLD_NOLOAD), "zeMemGetAddressRange"));
        std::pair<void *, size_t> range;
        ask(sycl::get_native<LEVEL_ZERO>(context), ptr, &range.first, &range.second);
        return range;
    }

    // Returns how many blocks had a wrong type or alignment, or lost their contents.
    size_t churn(Kind kind, unsigned seed) const {
        struct Block {
            char *ptr;
            size_t size;
            char mark;
        } blocks[64] = {};
        size_t faults = 0;
        for (unsigned step = 0; step < 600 + 64; step++) {
            Block &block = blocks[step % 64];
            if (block.ptr && kind != Kind::device) {
                faults += std::count(block.ptr, block.ptr + block.size, block.mark) != ssize_t(block.size);
            }
            sycl::free(block.ptr, context);
            if (step >= 600) continue;
            size_t size = 1 + rand_r(&seed) % (16 << step % 14), align = 1 << step % 13;
            block = {allocate(size, kind, align), size, char(step + seed)};
            faults += sycl::get_pointer_type(block.ptr, context) != kind || uintptr_t(block.ptr) % align != 0;
            if (kind != Kind::device) std::memset(block.ptr, block.mark, size);
        }
        return faults;
    }

    void threads() const {
        for (auto [name, kind] : KINDS) {
            std::atomic<size_t> faults{0};
            std::vector<std::thread> threads;
            for (unsigned seed = 0; seed < 4; seed++) threads.emplace_back([&, seed, kind = kind] { faults += churn(kind, seed); });
            for (auto &thread : threads) thread.join();
            std::cout << name << " on four threads: " << faults << " faults\n";
        }
    }

    // Blocks that the adapter does not pool are the driver's own, from their allocation to their free.
    void unpooled(const char *name, Kind kind, size_t count, size_t size, size_t align) const {
        std::vector<char *> blocks(count);
        size_t at_base = 0, in_all = 0, gone = 0;
        for (char *&block : blocks) {
            auto [base, length] = range_of(block = allocate(size, kind, align));
            at_base += base == block, in_all += length;
        }
        for (char *block : blocks) {
            sycl::free(block, context);
            gone += range_of(block).first == nullptr;
        }
        std::cout << name << ", " << count << " of " << size << " at " << align << ": " << at_base << " at their base, "
                  << in_all << " bytes, " << gone << " gone\n";
    }

    void limits() const {
        size_t largest = device.get_info<sycl::info::device::max_mem_alloc_size>();
        if (largest <= 4096 * MIB) unpooled("the largest", Kind::device, 1, largest, 0);
        // A size that is refused is no shortage, so it empties no pool.
        char *kept = allocate(MIB, Kind::device);
        sycl::free(kept, context);
        std::cout << "too large: " << (allocate(size_t(1) << 41, Kind::device) ? "given" : "refused") << ", and an idle block "
                  << (range_of(kept).first ? "stays\n" : "goes\n");
    }

    void buffers() const {
        std::vector<char *> blocks(8);
        for (char *&block : blocks) block = allocate(8 * MIB, Kind::device);
        for (char *block : blocks) {
            try {
                auto buffer = sycl::make_buffer<LEVEL_ZERO, char, 1>({block, sycl::ext::oneapi::level_zero::ownership::keep}, context);
                std::cout << "a buffer of " << buffer.byte_size() << " bytes\n";
            } catch (const sycl::exception &error) {
                std::cout << "no buffer: " << error.what() << '\n';
            }
            sycl::free(block, context);
        }
    }

    void memory_pool() const {
        pools::memory_pool pool(context, device, Kind::device);
        sycl::queue queue(context, device, sycl::property::queue::in_order{});
        for (size_t size : {size_t(100), MIB, 16 * MIB}) {
            void *block = pools::async_malloc_from_pool(queue, size, pool);
            std::cout << "from a memory pool, " << size << ": " << (sycl::get_pointer_type(block, context) == Kind::device ? "device" : "other")
                      << ", counted: " << (pool.get_used_size_current() >= size) << '\n';
            pools::async_free(queue, block);
        }
    }

    void observe() const {
        threads();
        for (auto [name, kind] : KINDS) {
            unpooled(name, kind, kind == Kind::device ? 200 : 20, 8 * MIB, 0);
            unpooled(name, kind, 3, 5 * MIB + 1, 0);
            unpooled(name, kind, 3, 5 * MIB, 65536);
        }
        unpooled("shared", Kind::shared, 10, 100, 0);
        limits();
        buffers();
    }

    static size_t resident() {
        // With no GPU, the driver takes its memory from malloc, which would keep it.
        malloc_trim(0);
        size_t pages;
        std::ifstream("/proc/self/statm") >> pages >> pages;
        return pages * getpagesize();
    }

    bool idle(size_t size) const {
        sycl::free(allocate(1, Kind::device), context);
        std::vector<char *> blocks(1024 * MIB / size);
        size_t before = resident();
        for (char *&block : blocks) std::memset(block = allocate(size, Kind::host), 1, size);
        bool has_grown = resident() > before + 1000 * MIB;
        for (char *block : blocks) sycl::free(block, context);
        for (int waits = 0; waits < 200 && resident() > before + 32 * MIB; waits++) {
            sycl::free(allocate(MIB, Kind::device), context);
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
        }
        return has_grown && resident() <= before + 32 * MIB;
    }
};

} // namespace

int main(int count, char **arguments) {
    std::cout << std::unitbuf;
    Program program;
    if (count == 3 && !std::strcmp(arguments[1], "idle")) {
        std::cout << "the memory " << (program.idle(std::stoul(arguments[2])) ? "has left\n" : "is still there\n");
    } else if (count == 2 && !std::strcmp(arguments[1], "observe")) {
        program.observe();
    } else if (count == 2 && !std::strcmp(arguments[1], "pool")) {
        program.memory_pool();
    } else {
        return 2;
    }
}
