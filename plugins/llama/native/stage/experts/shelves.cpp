#include "shelves.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <system_error>
#include <utility>

namespace stagemesh {

// The matrices of the layer that has the most in the pool, and those of all.
static std::pair<size_t, size_t> least_and_most(const Places & pool) {
    std::map<int, size_t> by_layer;
    size_t                least = 0, most = 0;
    for (const Shelf * shelf : pool.shelves) {
        least = std::max(least, by_layer[shelf->layer] += shelf->entries.size());
        most += shelf->entries.size();
    }
    return { least, most };
}

Shelves::Shelves(const std::vector<Shelf *> & shelves, size_t budget) {
    for (Shelf * shelf : shelves) {
        const auto alike = std::find_if(pools.begin(), pools.end(), [&](const Places & pool) { return pool.bytes == shelf->matrix_bytes; });
        shelf->pool      = alike != pools.end() ? &*alike : &pools.emplace_back(Places{ shelf->matrix_bytes, {}, {} });
        shelf->pool->shelves.push_back(shelf);
    }
    double needed = 0, further = 0;
    for (const Places & pool : pools) {
        const auto [least, most] = least_and_most(pool);
        needed += least * pool.bytes;
        further += (most - least) * pool.bytes;
    }
    const double part = std::clamp((budget - needed) / std::max(further, 1.0), 0.0, 1.0);
    for (Places & pool : pools) {
        const auto [least, most] = least_and_most(pool);
        pool.free.resize(least + size_t(part * (most - least)));
        bytes += pool.free.size() * pool.bytes;
    }

    char * next = static_cast<char *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (next == MAP_FAILED) {
        throw std::bad_alloc();
    }
    memory = { next, [length = bytes](void * base) { munmap(base, length); } };
#ifdef MADV_HUGEPAGE  // a read into small pages is in hundreds of parts, which can make it five times as slow
    madvise(next, bytes, MADV_HUGEPAGE);
#endif
    for (Places & pool : pools) {
        std::generate(pool.free.rbegin(), pool.free.rend(), [&] { return std::exchange(next, next + pool.bytes); });
    }
}

static char * give_way(const Places & pool, uint64_t product, uint64_t guess) {
    const auto stays = [&](const Shelf::Entry & entry) {
        return !entry.place || entry.pending || entry.wanted == product || (guess && entry.guessed == guess);
    };
    const auto emptier = [](const Shelf * a, const Shelf * b) { return a->held * b->entries.size() < b->held * a->entries.size(); };
    for (std::vector<Shelf *> left = pool.shelves; !left.empty();) {
        const auto     fullest = std::max_element(left.begin(), left.end(), emptier);
        Shelf::Entry * oldest  = nullptr;
        for (Shelf::Entry & entry : (*fullest)->entries) {
            oldest = !stays(entry) && (!oldest || entry.used < oldest->used) ? &entry : oldest;
        }
        if (oldest) {
            (*fullest)->held--;
            return std::exchange(oldest->place, nullptr);
        }
        left.erase(fullest);
    }
    return nullptr;
}

bool Shelves::place(Shelf & shelf, Shelf::Entry & entry, uint64_t product, uint64_t guess) {
    if (std::vector<char *> & free = shelf.pool->free; !free.empty()) {
        entry.place = free.back();
        free.pop_back();
    } else {
        entry.place = give_way(*shelf.pool, product, guess);
    }
    shelf.held += entry.place != nullptr;
    return entry.place;
}

}  // namespace stagemesh
