// stagemesh.Window, read from the array that msgspec makes of it.
#pragma once

#include "support.h"

#include <vector>

// Its fields in order: type, name, and the value for None. A test holds this to the Python class.
#define WINDOW_FIELDS(FIELD, UNUSED)    \
    FIELD(int, slot, 0)                 \
    UNUSED(epoch)                       \
    FIELD(int, position, 0)             \
    FIELD(std::vector<int>, tokens, {}) \
    FIELD(int, outputs, 0)              \
    FIELD(json, opening, nullptr)       \
    FIELD(int, checkpoint, -1)          \
    FIELD(bool, embed, false)           \
    FIELD(int, onward, 0)               \
    FIELD(Ahead, ahead, {})             \
    FIELD(bool, undrafted, false)       \
    FIELD(json, source, nullptr)        \
    FIELD(std::string, save, "")        \
    FIELD(std::vector<int>, lengths, {}) \
    FIELD(Tile, tile, {})               \
    FIELD(int, lag, 0)

namespace stagemesh {

struct Ahead {
    int   tokens = 0;
    float floor  = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Ahead, tokens, floor)
};

struct Tile {
    int              rows = 0;
    std::vector<int> offsets;
    bool             two_way = false;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Tile, rows, offsets, two_way)
};

struct Window {
#define DECLARE(type, name, none) type name = none;
#define OMIT(name)
    WINDOW_FIELDS(DECLARE, OMIT)
#undef DECLARE
#undef OMIT

    int size() const { return tokens.size(); }

    bool is_move() const { return !source.is_null() || !save.empty(); }
};

inline void from_json(const json & fields, Window & window) {
    size_t next = 0;
#define READ(type, name, none)                                       \
    if (const json & field = fields.at(next++); !field.is_null()) { \
        window.name = field.get<type>();                             \
    }
#define SKIP(name) next++;
    WINDOW_FIELDS(READ, SKIP)
#undef READ
#undef SKIP
}

}  // namespace stagemesh
