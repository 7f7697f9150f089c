#include "pooling.h"

#include "llama-model.h"

#include <algorithm>
#include <cmath>

namespace stagemesh {

enum llama_pooling_type pooling_of(const llama_model & model) {
    const llama_hparams & shape = model.hparams;
    if (shape.causal_attn) {
        return std::max(shape.pooling_type, LLAMA_POOLING_TYPE_NONE);
    }
    // Most rerankers' files name no pooling, since llama-server is told theirs by a flag.
    if (model.cls_out || (model.cls && shape.pooling_type <= LLAMA_POOLING_TYPE_NONE)) {
        return LLAMA_POOLING_TYPE_RANK;
    }
    return std::max(shape.pooling_type, LLAMA_POOLING_TYPE_MEAN);
}

void check_reranker(const llama_model & model) {
    if (pooling_of(model) != LLAMA_POOLING_TYPE_RANK) {
        return;
    }
    const bool bert = model.arch == LLM_ARCH_BERT, word_pieces = bert && model.vocab.get_type() == LLAMA_VOCAB_TYPE_WPM;
    if (!model.hparams.causal_attn && model.hparams.n_cls_out > 1) {
        throw std::runtime_error("it sorts texts into " + std::to_string(model.hparams.n_cls_out) + " classes, where a reranker has one score");
    }
    const char * lacks = !model.cls_out && (bert || !model.cls)                                    ? "its classifier" :
                         bert && !model.cls                                                        ? "its pooler layer" :
                         word_pieces && !model.type_embd                                           ? "its token types" :
                         model.hparams.causal_attn && !llama_model_chat_template(&model, "rerank") ? "its rerank template" :
                                                                                                     nullptr;
    if (lacks) {
        throw std::runtime_error(std::string("this reranker's file lacks ") + lacks + ", so its scores would be wrong. " +
                                 (word_pieces ? "Name its safetensors repository or folder instead, which is imported whole" :
                                                "Convert it again with llama.cpp's convert_hf_to_gguf.py"));
    }
}

enum llama_pooling_type pooling_in_graph(const llama_model & model) {
    const auto how = pooling_of(model);
    if (how == LLAMA_POOLING_TYPE_LAST || how == LLAMA_POOLING_TYPE_RANK) {
        return how;
    }
    // Without it, these layers would be computed for every token.
    const bool layers_follow = model.output || model.dense_2_out_layers || model.dense_3_out_layers;
    return layers_follow && !model.hparams.causal_attn ? how : LLAMA_POOLING_TYPE_NONE;
}

std::vector<Input> inputs_of(const Window & window, int slots) {
    std::vector<Input> inputs;
    int                first = 0;
    for (const int size : window.lengths.empty() ? std::vector{ window.size() } : window.lengths) {
        inputs.push_back({ window.slot + slots * int(inputs.size()), first, size });
        first += size;
    }
    return inputs;
}

void Pool::add(llama_context * context, const Window & window, int slots, int first) {
    const llama_model & model    = *llama_get_model(context);
    const auto          how      = pooling_of(model);
    const bool          in_graph = llama_pooling_type(context) != LLAMA_POOLING_TYPE_NONE;
    const size_t        size     = how == LLAMA_POOLING_TYPE_RANK ? 1 : llama_model_n_embd_out(&model);
    const auto          inputs   = inputs_of(window, slots);
    if (window.position == 0) {
        pooled.clear();
    }
    pooled.resize(inputs.size() * size);

    auto vector = pooled.begin();
    for (const Input & input : inputs) {
        if (in_graph) {
            std::copy_n(llama_get_embeddings_seq(context, input.sequence), size, vector);
        }
        const int rows = in_graph ? 0 : how == LLAMA_POOLING_TYPE_CLS ? window.position == 0 : input.size;
        for (int row = 0; row < rows; row++) {
            const float * state = llama_get_embeddings_ith(context, first + input.first + row);
            std::transform(vector, vector + size, state, vector, std::plus<>());
        }
        vector += size;
    }
    if (!std::all_of(pooled.begin(), pooled.end(), [](float x) { return std::isfinite(x); })) {
        throw NotFinite("the model's embedding is not finite");
    }
}

}  // namespace stagemesh
