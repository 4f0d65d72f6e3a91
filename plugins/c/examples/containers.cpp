// A pool under std::pmr's containers, and under an ordinary one.

#include <cassert>
#include <map>
#include <string>
#include <vector>

#include <subpool.hpp>

int main() {
    subpool::pool pool(subpool::provider::host());
    {
        subpool::memory_resource resource(pool);
        std::pmr::map<int, std::pmr::string> names(&resource);
        names[1] = "a name that is too long to lie inside its string";

        std::vector<float, subpool::allocator<float>> weights(1000, 0.5f, pool);
        assert(pool.stats().allocations == 3 && pool.stats().used >= 4000);
    }
    assert(pool.stats().used == 0);
}
