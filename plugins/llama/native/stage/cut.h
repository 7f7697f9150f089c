// Cuts a built graph down to a range of layers.
#pragma once

#include "support.h"

#include <vector>

class llm_graph_result;
struct ggml_cgraph;
struct ggml_context;
struct ggml_tensor;
struct llm_graph_params;

namespace stagemesh {

// A tensor that crosses a cut has the shape [inner, tokens, outer].
struct Crossing {
    int64_t inner, outer;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Crossing, inner, outer)
};

// One side of a stage. Activations pass as a row for each token of the batch, which holds that
// token's part of each crossing tensor in turn.
struct Boundary {
    std::vector<Crossing> tensors;
    float *               rows = nullptr;

    int64_t row_floats() const;
};

// The inputs of these layers. Throws if the architecture does not tell them.
std::vector<ggml_tensor *> layer_inputs(const llm_graph_result & result, const std::vector<int> & layers);

// llama.cpp sets every input, even those that an edited graph does not read. Each needs a consumer, as
// the allocator does not notice when a tensor that has none outgrows its place.
std::vector<ggml_tensor *> inputs_of(const ggml_cgraph * graph);
void                       keep_inputs(ggml_context * context, ggml_cgraph * graph, const std::vector<ggml_tensor *> & inputs);

struct Cut {
    int      start, end, n_layer;
    Boundary in, out;
    std::vector<int> taps = {};  // the layers whose inputs an attached drafter reads at the last stage

    bool is_last() const { return end == n_layer; }

    void apply(llm_graph_result & result, const llm_graph_params & params) const;
};

}  // namespace stagemesh
