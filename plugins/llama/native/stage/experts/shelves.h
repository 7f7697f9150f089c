// Which experts are in memory, and which gives way to another. It has no threads, and reads nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

namespace stagemesh {

struct Places;

// One tensor's matrices.
struct Shelf {
    struct Entry {
        char *   place   = nullptr;
        bool     pending = false;
        uint64_t used    = 0;  // the number of the last token that was routed to it
        uint64_t wanted  = 0;  // the number of the last product that has asked for it
        uint64_t guessed = 0;  // that of the last guess that has named it
    };

    size_t             matrix_bytes = 0;
    int                layer        = 0;
    std::vector<Entry> entries;
    size_t             held = 0;
    Places *             pool = nullptr;
};

// Those of one size.
struct Places {
    size_t               bytes;
    std::vector<Shelf *> shelves;
    std::vector<char *>  free;
};

class Shelves {
  public:
    // It takes `budget` bytes, or what any one layer needs at once if that is more.
    Shelves(const std::vector<Shelf *> & shelves, size_t budget);

    // Gives an entry a place, which the least recently used one of the fullest shelf may have to give up.
    // So every layer keeps its part of the memory, and a prompt that passes over all of them empties none.
    // Entries that are pending, or that `product` wants, stay. So do those of `guess`, unless it is 0.
    static bool place(Shelf & shelf, Shelf::Entry & entry, uint64_t product, uint64_t guess);

    size_t bytes = 0;

  private:
    std::list<Places>       pools;
    std::shared_ptr<void> memory;
};

}  // namespace stagemesh
