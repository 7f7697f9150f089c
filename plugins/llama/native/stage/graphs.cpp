#include "graphs.h"

#include <algorithm>
#include <utility>

extern "C" bool ggml_backend_sched_share_buffers(ggml_backend_sched_t sched, ggml_backend_sched_t other);  // patch 0013

namespace stagemesh {

static constexpr size_t MOST = 12;

// A graph is built again if another has outgrown the buffers since it ran.
static void share_buffers(llama_context::graph_state & state, ggml_backend_sched_t other) {
    if (!ggml_backend_sched_share_buffers(state.sched.get(), other)) {
        state.active = nullptr;
    }
}

void Graphs::put_back() {
    if (std::exchange(lent, false)) {
        context.synchronize();
        share_buffers(kept.front().state, context.get_sched());
        context.swap_graph(kept.front().state);
    }
}

void Graphs::choose(const std::vector<Window> & frame) {
    put_back();
    context.sched_reserve();  // if one is due, it is for the widest frame
    for (Kept & each : kept) {
        share_buffers(each.state, context.get_sched());
    }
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
    for (const auto & [key, scale] : frame.front().adapters) {
        shape.push_back(std::hash<std::string>()(key) ^ std::hash<float>()(scale));
    }
    auto found = std::find_if(kept.begin(), kept.end(), [&](const Kept & each) { return each.shape == shape; });
    if (found == kept.end()) {
        found        = kept.size() < MOST ? kept.emplace(kept.end()) : std::prev(kept.end());
        found->shape = shape;
    }
    kept.splice(kept.begin(), kept, found);
    context.synchronize();
    context.swap_graph(found->state);
    ggml_backend_sched_share_buffers(context.get_sched(), found->state.sched.get());  // if it is new
    lent = true;
}

}  // namespace stagemesh
