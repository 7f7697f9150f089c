#include "attached.h"

#include "ggml-impl.h"
#include "lazy_ram.h"
#include "llama-graph.h"
#include "llama-model.h"
#include "options.h"

namespace stagemesh {

static common_speculative_type type_of(const llama_model & attached) {
    return attached.arch == LLM_ARCH_EAGLE3 ? COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 :
           attached.arch == LLM_ARCH_DFLASH ? COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH :  // DSpark too
                                             COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
}

SideFile::SideFile(const std::string & header, json given, llama_model_params params) : extents(std::move(given)) {
    params.stage    = this;
    params.load_mtp = true;
    loaded          = open_model(header, params);
}

ggml_backend_dev_t SideFile::device(int, ggml_backend_dev_t planned) const {
    const bool ram = making_caches && !extents.is_null() && ggml_backend_dev_type(planned) == GGML_BACKEND_DEVICE_TYPE_CPU;
    return ram ? lazy_ram() : planned;
}

// Some attached drafters attend to the model's own cache.
void SideFile::edit_graph(llm_graph_result & result, const llm_graph_params &) {
    making_caches            = false;
    const ggml_cgraph & graph = *result.get_gf();
    std::for_each_n(graph.leafs, graph.n_leafs, [&](const ggml_tensor * leaf) {
        leaves.insert(leaf->name);
        if (is_nowhere(leaf)) {
            throw std::runtime_error(std::string("the drafter reads ") + leaf->name + ", which is on another stage");
        }
    });
}

std::vector<int> SideFile::taps(const llama_model & target) const {
    const auto must_equal = [](const char * what, int64_t own, int64_t targets) {
        if (own != targets) {
            throw std::runtime_error(std::string("the drafter was made for another model: its ") + what + " is " +
                                     std::to_string(own) + ", and the model's is " + std::to_string(targets));
        }
    };
    must_equal("vocabulary", loaded->vocab.n_tokens(), target.vocab.n_tokens());
    const int32_t * first = llama_model_target_layer_ids(model());
    const int       count = llama_model_target_layer_ids_n(model()), n_layer = target.hparams.n_layer();
    if (count == 0) {
        must_equal("width", llama_model_n_embd_out(model()), llama_model_n_embd_out(&target));
        return {};
    }
    must_equal("width", loaded->hparams.n_embd_inp_enc() / count, target.hparams.n_embd);
    std::vector<int> layers(first, first + count);
    for (const int layer : layers) {
        if (layer < 0 || layer > n_layer) {
            must_equal("depth", layer, n_layer);
        }
    }
    if (loaded->arch == LLM_ARCH_EAGLE3) {  // it takes the last layer's output as an MTP head does
        layers.erase(std::remove(layers.begin(), layers.end(), n_layer), layers.end());
    }
    return layers;
}

llama_context_ptr open_attached(llama_model * attached, llama_context * target, llama_context_params params) {
    const bool mtp   = type_of(*attached) == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    params.ctx_type  = mtp ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
    params.ctx_other = target;
    params.n_rs_seq  = 0;
    return open_context(attached, params);
}

Attached::Attached(llama_model * attached, llama_context * target, const llama_context_params & params, int n_draft) :
    context(open_attached(attached, target, params)), drafted(params.n_seq_max), ends(params.n_seq_max) {
    // Or the model's graph would copy each layer's input to a buffer, from a node that a cut removes.
    setenv("LLAMA_DFLASH_DEV", "0", true);

    common_params_speculative settings;
    settings.types                  = { type_of(*attached) };
    settings.draft.ctx_tgt          = target;
    settings.draft.ctx_dft          = context.get();
    settings.draft.n_max            = std::min<int>(n_draft, params.n_ubatch - 1);
    settings.draft.p_min            = 0;
    settings.draft.backend_sampling = false;
    driver.reset(common_speculative_init(settings, params.n_seq_max));
    if (!driver) {
        throw std::runtime_error(with_logged_errors("its drafter does not start"));
    }
}

void Attached::rewind(llama_seq_id slot, llama_pos position) {
    llama_memory_seq_rm(llama_get_memory(context.get()), slot, position, -1);
    std::vector<uint8_t> state;
    if (position == 0 && common_speculative_get_state(driver.get(), slot, state)) {
        // The driver pairs a token with the hidden state before it, and a first token has none.
        std::fill(state.begin(), state.end(), 0);
        common_speculative_set_state(driver.get(), slot, state);
    }
}

// EAGLE-3 pairs a state with the next token, so its cache is one short after a batch. The driver would
// fill that gap from a state that it has overwritten by then, and in a copied slot not at all.
void Attached::fill_gap(llama_seq_id slot, llama_token token, llama_pos position) {
    const llama_model * attached = llama_get_model(context.get());
    const llama_pos     held    = llama_memory_seq_pos_max(llama_get_memory(context.get()), slot) + 1;
    if (attached->arch != LLM_ARCH_EAGLE3 || held + 1 != position) {
        return;
    }
    if (ends[slot] == position) {
        draft_after(slot, token, position);
        rewind(slot, position);
        return;
    }
    const std::vector<float> unknown(llama_model_n_embd(attached));
    common_batch             pair(context.get());
    pair.set_embd(pair.add(token, held, slot, false), { unknown.data(), 1, unknown.size() });
    if (llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, pair.get()) != 0) {
        throw std::runtime_error(with_logged_errors("the drafter failed"));
    }
}

void Attached::follow(const common_batch & batch) {
    for (int i = 0; i < batch.size(); i++) {
        const auto & token = batch.tokens[i];
        if (i == 0 || batch.tokens[i - 1].seq_id != token.seq_id) {
            fill_gap(token.seq_id, token.id, token.pos[0]);
        }
        ends[token.seq_id] = token.pos[0] + 1;
    }
    if (!common_speculative_process(driver.get(), batch)) {
        throw std::runtime_error(with_logged_errors("the drafter failed"));
    }
}

llama_tokens Attached::draft(llama_seq_id slot, llama_pos position, int size, int row, llama_token token) {
    // The driver aborts if it is told of a rollback in a slot for which it has never drafted.
    if (!drafted[slot] && draft_after(slot, token, position + size).empty()) {
        throw std::runtime_error(with_logged_errors("its drafter makes no drafts"));
    }
    drafted[slot] = true;
    ends[slot]    = position + row + 1;
    common_speculative_accept(driver.get(), slot, row);
    return draft_after(slot, token, position + row + 1);
}

llama_tokens Attached::draft_after(llama_seq_id slot, llama_token token, llama_pos position) {
    rewind(slot, position);
    const llama_tokens                history;
    llama_tokens                      tokens;
    common_speculative_draft_params & ask = common_speculative_get_draft_params(driver.get(), slot);
    ask.drafting                          = true;
    ask.pos0                              = position;
    ask.id_last                           = token;
    ask.prompt                            = &history;
    ask.result                            = &tokens;
    common_speculative_draft(driver.get());
    return tokens;
}

}  // namespace stagemesh
