#include "cut.h"

#include "ggml-impl.h"
#include "levels.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>

namespace stagemesh {

int64_t Boundary::row_floats() const {
    int64_t total = 0;
    for (const Crossing & tensor : tensors) {
        total += tensor.inner * tensor.outer;
    }
    return total;
}

namespace {

// Moves activations between the rows of a boundary and a graph's tensors. llama.cpp splits and
// reorders a batch into micro-batches, so each token's row is found by its index in the batch.
class Exchange : public llm_graph_input_i {
  public:
    Exchange(const Cut & cut, std::vector<ggml_tensor *> inputs, std::vector<ggml_tensor *> outputs) :
        cut(cut), inputs(std::move(inputs)), outputs(std::move(outputs)) {}

    void set_input(const llama_ubatch * ubatch) override { move(cut.in, inputs, *ubatch, true); }

    void after_compute(const llama_ubatch * ubatch, ggml_backend_sched_t sched) override {
        if (!outputs.empty()) {
            ggml_backend_sched_synchronize(sched);
            move(cut.out, outputs, *ubatch, false);
        }
    }

    // The shapes follow from the micro-batch's, which llama.cpp has already compared.
    bool can_reuse(const llm_graph_params &) override { return true; }

  private:
    void move(const Boundary & side, const std::vector<ggml_tensor *> & tensors, const llama_ubatch & ubatch, bool in) {
        const int64_t width  = side.row_floats();
        float *       column = side.rows;
        for (size_t t = 0; t < tensors.size(); t++) {
            const auto [inner, outer] = side.tensors[t];
            staging.resize(ggml_nelements(tensors[t]));
            if (!in) {
                ggml_backend_tensor_get(tensors[t], staging.data(), 0, ggml_nbytes(tensors[t]));
            }
            float * packed = staging.data();
            for (int64_t o = 0; o < outer; o++, column += inner) {
                for (uint32_t i = 0; i < ubatch.n_tokens; i++, packed += inner) {
                    float * row = column + ubatch.data->batch_idxs[i] * width;
                    memcpy(in ? packed : row, in ? row : packed, inner * sizeof(float));
                }
            }
            if (in) {
                ggml_backend_tensor_set(tensors[t], staging.data(), 0, ggml_nbytes(tensors[t]));
            }
        }
    }

    const Cut &                cut;
    std::vector<ggml_tensor *> inputs, outputs;
    std::vector<float>         staging;
};

// Whether the tensor is [inner, tokens, outer]. Each of the three may span several axes.
bool has_shape(const ggml_tensor * tensor, const Crossing & expected, int64_t n_tokens) {
    int64_t spanned = 1;
    int     axis    = 0;
    for (const int64_t size : { expected.inner, n_tokens, expected.outer }) {
        const int64_t wanted = spanned * size;
        while (spanned < wanted && axis < GGML_MAX_DIMS) {
            spanned *= tensor->ne[axis++];
        }
        if (spanned != wanted) {
            return false;
        }
    }
    return spanned == ggml_nelements(tensor);
}

void check_shapes(const Boundary & side, const std::vector<ggml_tensor *> & tensors, int64_t n_tokens) {
    const bool same = std::equal(
        tensors.begin(), tensors.end(), side.tensors.begin(), side.tensors.end(),
        [&](const ggml_tensor * tensor, const Crossing & expected) {
            return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) && has_shape(tensor, expected, n_tokens);
        });
    if (!same) {
        throw std::runtime_error("the tensors that cross the cut are not those that the survey found");
    }
}

void turn_into_input(ggml_tensor * tensor, const std::vector<ggml_tensor *> & kept) {
    if (ggml_tensor * base = tensor->view_src) {
        // It was computed in place, so its views point past it, at a tensor that is now gone.
        for (ggml_tensor * other : kept) {
            if (other != tensor && other->view_src == base) {
                other->view_src = tensor;
                other->view_offs -= tensor->view_offs;
            }
        }
    }
    tensor->op        = GGML_OP_NONE;
    tensor->view_src  = nullptr;
    tensor->view_offs = 0;
    tensor->flags     = GGML_TENSOR_FLAG_INPUT | (tensor->flags & GGML_TENSOR_FLAG_OUTPUT);
    std::fill(std::begin(tensor->src), std::end(tensor->src), nullptr);
}

// llama.cpp takes the logits' first rows for the outputs', even from a graph that kept every row.
void select_outputs(llm_graph_result & result, const llm_graph_params & params) {
    if (!result.t_logits || ggml_nrows(result.t_logits) == params.n_outputs) {
        return;
    }
    auto input     = std::make_unique<llm_graph_input_out_ids>(params.model->hparams, params.cparams, params.n_outputs);
    input->out_ids = ggml_set_name(ggml_new_tensor_1d(result.get_ctx(), GGML_TYPE_I32, params.n_outputs), "out_ids");
    ggml_set_input(input->out_ids);
    result.t_logits = ggml_get_rows(result.get_ctx(), result.t_logits, input->out_ids);
    ggml_set_output(result.t_logits);
    ggml_build_forward_expand(result.get_gf(), result.t_logits);
    result.add_input(std::move(input));
}

}  // namespace

std::vector<ggml_tensor *> layer_inputs(const llm_graph_result & result, const std::vector<int> & layers) {
    std::vector<ggml_tensor *> tensors;
    for (const int layer : layers) {
        if (!tensors.emplace_back(result.get_layer_inp(layer))) {
            throw std::runtime_error("llama.cpp cannot give a drafter this architecture's layer " + std::to_string(layer));
        }
    }
    return tensors;
}

std::vector<ggml_tensor *> inputs_of(const ggml_cgraph * graph) {
    std::vector<ggml_tensor *> inputs;
    std::copy_if(graph->leafs, graph->leafs + graph->n_leafs, std::back_inserter(inputs),
                 [](const ggml_tensor * leaf) { return leaf->flags & GGML_TENSOR_FLAG_INPUT; });
    return inputs;
}

void keep_inputs(ggml_context * context, ggml_cgraph * graph, const std::vector<ggml_tensor *> & inputs) {
    for (ggml_tensor * tensor : inputs) {
        if (!ggml_hash_contains(&graph->visited_hash_set, tensor)) {
            ggml_build_forward_order(graph, ggml_reshape(context, tensor, tensor));
        }
    }
}

void Cut::apply(llm_graph_result & result, const llm_graph_params & params) const {
    const auto tapped = layer_inputs(result, taps);
    if (is_last()) {
        select_outputs(result, params);
        std::for_each(tapped.begin(), tapped.end(), ggml_set_output);
    }
    if (start == 0 && is_last()) {
        return;
    }
    ggml_cgraph * graph = result.get_gf();
    const Levels  levels(graph, n_layer, tapped, result.t_inp_embd);
    const auto    inputs  = levels.crossing(start);
    const auto    outputs = levels.crossing(end);
    const int64_t width = params.ubatch.token ? result.t_inp_tokens->ne[0] : params.ubatch.n_tokens;
    check_shapes(in, inputs, width);
    check_shapes(out, outputs, width);

    std::vector<ggml_tensor *> written = inputs_of(graph);
    written.insert(written.begin(), inputs.begin(), inputs.end());
    const auto kept = levels.needed(start, end);

    auto & fused = result.fused_nodes;
    fused.erase(std::remove_if(fused.begin(), fused.end(),
                               [&](const llm_graph_fused_node & node) { return node.il < start || node.il >= end; }),
                fused.end());
    if (!is_last()) {
        result.t_logits = result.t_embd = result.t_embd_pooled = result.t_h_nextn = nullptr;
    }
    for (ggml_tensor * tensor : inputs) {
        turn_into_input(tensor, kept);
    }
    for (ggml_tensor * tensor : outputs) {
        ggml_set_output(tensor);
    }
    ggml_graph_clear(graph);
    for (ggml_tensor * tensor : kept) {
        ggml_build_forward_order(graph, tensor);
    }
    keep_inputs(result.get_ctx(), graph, written);
    result.add_input(std::make_unique<Exchange>(*this, inputs, outputs));
}

}  // namespace stagemesh
