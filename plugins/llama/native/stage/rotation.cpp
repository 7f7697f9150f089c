#include "rotation.h"

#include "llama-graph.h"

#include <algorithm>

namespace stagemesh {

class Rotation::Input : public llm_graph_input_i {
  public:
    Input(const Rotation & rotation, llm_graph_input_ptr upstream) : rotation(rotation), upstream(std::move(upstream)) {}

    void set_input(const llama_ubatch * ubatch) override {
        llama_ubatch           rotated = *ubatch;
        std::vector<llama_pos> axes;
        if (!rotation.positions.empty()) {
            for (uint32_t axis = 0; axis < ubatch->n_pos; axis++) {
                for (uint32_t i = 0; i < ubatch->n_tokens; i++) {
                    axes.push_back(rotation.positions.at(ubatch->data->batch_idxs[i]).at(axis));
                }
            }
            rotated.pos = axes.data();
        }
        upstream->set_input(&rotated);
    }

    bool can_reuse(const llm_graph_params & params) override { return upstream->can_reuse(params); }

  private:
    const Rotation &    rotation;
    llm_graph_input_ptr upstream;
};

void Rotation::follow(const std::vector<Window> & frame) {
    positions.clear();
    if (std::all_of(frame.begin(), frame.end(), [](const Window & each) { return !each.lag && each.tile.offsets.empty(); })) {
        return;
    }
    for (const Window & window : frame) {
        const int                start   = window.position - window.lag;
        const std::vector<int> & offsets = window.tile.offsets;
        for (int i = 0; i < window.size(); i++) {
            const auto axis = [&](int number) { return offsets.at(4 * i + number); };
            positions.push_back(offsets.empty() ? std::array{ start + i, start + i, start + i, 0 } :
                                                  std::array{ start + axis(0), start + axis(1), start + axis(2), axis(3) });
        }
    }
}

void Rotation::edit_graph(llm_graph_result & result) const {
    for (llm_graph_input_ptr & input : result.inputs) {
        if (dynamic_cast<llm_graph_input_pos *>(input.get())) {
            input = std::make_unique<Input>(*this, std::move(input));
        }
    }
}

}  // namespace stagemesh
