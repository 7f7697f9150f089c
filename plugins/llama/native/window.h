// stagemesh.Window, read from the array that msgspec makes of it.
#pragma once

#include "support.h"

#include <vector>

namespace stagemesh {

struct Window {
    int              slot, position;
    std::vector<int> tokens;
    int              outputs;
    json             opening;     // null for none
    int              checkpoint;  // -1 for none
    bool             embed;
    int              onward;

    int size() const { return tokens.size(); }
};

inline void from_json(const json & fields, Window & window) {
    const json & checkpoint = fields.at(6);
    window = { fields.at(0), fields.at(2), fields.at(3), fields.at(4), fields.at(5),
               checkpoint.is_null() ? -1 : checkpoint.get<int>(), fields.at(7), fields.at(8) };
}

}  // namespace stagemesh
