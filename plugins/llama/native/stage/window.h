// The windows and moves of stagemesh, read from the maps that msgspec makes of them.
#pragma once

#include "support.h"

#include <numeric>
#include <stdexcept>
#include <vector>

namespace stagemesh {

// A window's logits or vector, as damaged weights make them.
struct NotFinite : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Tile {
    int              rows = 0;
    std::vector<int> offsets;
    bool             two_way = false;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Tile, rows, offsets, two_way)
};

// Adapters by their keys, with their scales.
using Mix = std::vector<std::pair<std::string, float>>;

// Any of the four kinds: one batch of llama.cpp's is made of them all.
struct Window {
    int              slot = 0, position = 0, outputs = 0, checkpoint = -1, lag = 0;
    std::vector<int> tokens;
    json             opening;
    bool             attached = true;
    int              ahead    = 0;   // the most tokens in its outcome, if it may go ahead
    float            floor    = -1;  // if not negative, their chances are wanted
    Tile             tile;
    bool             embed = false;
    std::vector<int> lengths;  // of a Pack's inputs
    Mix              adapters;

    int size() const { return tokens.size(); }
};

inline size_t width_of(const std::vector<Window> & frame) {
    return std::accumulate(frame.begin(), frame.end(), size_t(0), [](size_t sum, const Window & each) { return sum + each.size(); });
}

inline void from_json(const json & given, Window & window) {
    const std::string & type = given.at("type").get_ref<const std::string &>();
    window.slot              = given.at("slot");
    window.position          = given.value("position", 0);
    window.outputs           = given.value("outputs", int(type == "Pack"));
    window.checkpoint        = given.value("checkpoint", -1);
    window.lag               = given.value("lag", 0);
    window.tokens            = given.value("tokens", std::vector<int>());
    window.opening           = given.value("opening", json());
    window.attached          = given.value("attached", true);
    window.tile              = given.value("tile", Tile());
    window.adapters          = given.value("adapters", Mix());
    window.embed             = type == "Pool" || type == "Pack";
    if (const auto ahead = given.find("ahead"); ahead != given.end()) {
        window.ahead = ahead->at("tokens");
        window.floor = ahead->at("floor").is_null() ? -1 : ahead->at("floor").get<float>();
    }
    for (const json & input : given.value("inputs", json::array())) {
        window.lengths.push_back(input.size());
        window.tokens.insert(window.tokens.end(), input.begin(), input.end());
    }
}

}  // namespace stagemesh
