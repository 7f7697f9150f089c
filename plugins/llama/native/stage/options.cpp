#include "options.h"

#include "llama-context.h"
#include "llama-model.h"
#include "pooling.h"

#include <algorithm>

namespace stagemesh {

// DeepSeek V4's compressors roll back by upstream's snapshots, each of which is a copy of their state.
// Other recurrent state has a journal.
static constexpr uint32_t SNAPSHOTS = 7;

static ggml_type cache_type(const std::string & name) {
    std::string known;
    for (ggml_type type : { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_1,
                            GGML_TYPE_Q5_0, GGML_TYPE_Q4_1, GGML_TYPE_Q4_0, GGML_TYPE_IQ4_NL }) {
        if (name == ggml_type_name(type)) {
            return type;
        }
        known += std::string(known.empty() ? "" : ", ") + ggml_type_name(type);
    }
    throw std::runtime_error("'" + name + "' is not a cache type. Use one of " + known);
}

static void scale_rope(llama_context_params & params, const json & options) {
    if (const json & type = options.at("rope_scaling"); !type.is_null()) {
        params.rope_scaling_type = type == "yarn"   ? LLAMA_ROPE_SCALING_TYPE_YARN :
                                   type == "linear" ? LLAMA_ROPE_SCALING_TYPE_LINEAR :
                                                      LLAMA_ROPE_SCALING_TYPE_NONE;
    }
    if (const json & scale = options.at("rope_scale"); !scale.is_null()) {
        params.rope_freq_scale = 1.0f / scale.get<float>();
    }
    if (const json & original = options.at("yarn_orig_ctx"); !original.is_null()) {
        params.yarn_orig_ctx = original;
    }
}

llama_model_params model_params(const json & options) {
    llama_model_params params = llama_model_default_params();
    params.load_mode          = LLAMA_LOAD_MODE_NONE;  // the file holds only the header
    params.lazy_mode          = LLAMA_LAZY_MODE_OFF;
    params.no_host            = true;
    params.load_mtp           = options.at("attached_tokens") > 0;
    params.progress_callback  = [](float, void *) { return true; };
    return params;
}

llama_context_params context_params(const json & options, bool pooled) {
    llama_context_params params = llama_context_default_params();
    params.n_seq_max            = options.at("slots");
    params.n_ctx                = params.n_seq_max * GGML_PAD(options.at("context").get<uint32_t>(), 256);
    params.n_batch              = options.at("width");
    params.n_ubatch             = params.n_batch;
    params.n_rs_seq             = options.at("drafts") ? SNAPSHOTS : 0;
    params.type_k               = cache_type(options.at("cache_type_k"));
    params.type_v               = cache_type(options.at("cache_type_v"));
    params.kv_unified           = pooled;
    params.swa_full             = options.at("exact") && !pooled;  // only a pool is read in the order of positions
    params.no_perf              = false;
    scale_rope(params, options);
    return params;
}

llama_model_ptr open_model(const std::string & path, const llama_model_params & params) {
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    if (!model) {
        throw std::runtime_error(with_logged_errors("llama.cpp cannot load it"));
    }
    return model;
}

llama_context_ptr open_context(llama_model * model, llama_context_params params) {
    if (model->arch != LLM_ARCH_DEEPSEEK4 && model->arch != LLM_ARCH_DEEPSEEK41) {
        params.n_rs_seq = 0;
    }
    params.embeddings   = pooling_of(*model) != LLAMA_POOLING_TYPE_NONE;
    params.pooling_type = pooling_in_graph(*model);
    llama_context_ptr context(llama_init_from_model(model, params));
    if (!context) {
        throw std::runtime_error(with_logged_errors("llama.cpp cannot run it with these settings"));
    }
    return context;
}

bool must_pool(const llama_model & model) {
    return model.arch == LLM_ARCH_KIMI_LINEAR || model.arch == LLM_ARCH_MINIMAX_01;
}

// A device says so by asking for room beside attention's result: Metal always, and CUDA for a quantized cache.
static bool copies_cache(const ggml_tensor * node) {
    const ggml_tensor * cache = node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[1]->view_src : nullptr;
    return cache && cache->buffer &&
           ggml_backend_buft_get_alloc_size(ggml_backend_buffer_get_type(cache->buffer), node) >= ggml_nbytes(node) + ggml_nbytes(cache) / 2;
}

bool pool_is_dear(const llama_context & context) {
    const llama_cparams & params = context.get_cparams();
    if (!params.kv_unified || must_pool(context.get_model())) {
        return false;
    }
    if (params.n_seq_max == 1) {  // a list of cells would only keep a GPU from its quickest kernels
        return !context.get_model().devices.empty();
    }
    ggml_cgraph * graph = context.get_gf_res_reserve()->get_gf();
    return !params.fused_kv_rows || std::any_of(ggml_graph_nodes(graph), ggml_graph_nodes(graph) + ggml_graph_n_nodes(graph), copies_cache);
}

size_t output_bytes(const llama_model & model, const json & options) {
    const bool logits = model.hparams.causal_attn && pooling_in_graph(model) == LLAMA_POOLING_TYPE_NONE;
    return options.at("width").get<size_t>() * (logits ? model.vocab.n_tokens() : model.hparams.n_embd_out()) * sizeof(float);
}

}  // namespace stagemesh
