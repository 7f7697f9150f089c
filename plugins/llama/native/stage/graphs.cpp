#include "graphs.h"

#include <algorithm>
#include <utility>

namespace stagemesh {

// Each has buffers of its own, which grow with its width.
static constexpr size_t MOST   = 12;
static constexpr int    WIDEST = 64;

void Graphs::put_back() {
    if (std::exchange(lent, false)) {
        context.swap_graph(kept.front().state);
    }
}

void Graphs::choose(const std::vector<Window> & frame) {
    put_back();
    context.sched_reserve();  // if one is due, it is for the widest frame
    std::vector<int> shape;
    int              tokens = 0;
    for (const Window & window : frame) {
        if (window.size() > 0) {
            shape.insert(shape.end(), { window.size(), window.outputs });
            tokens += window.size();
        }
    }
    if (tokens > WIDEST) {
        return;
    }
    auto found = std::find_if(kept.begin(), kept.end(), [&](const Kept & each) { return each.shape == shape; });
    if (found == kept.end()) {
        found        = kept.size() < MOST ? kept.emplace(kept.end()) : std::prev(kept.end());
        found->shape = shape;
    }
    kept.splice(kept.begin(), kept, found);
    context.swap_graph(found->state);
    lent = true;
}

}  // namespace stagemesh
