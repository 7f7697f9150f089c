#include "mtp.h"

#include "options.h"

namespace stagemesh {

Mtp::Mtp(llama_model * model, llama_context * target, llama_context_params params, int n_draft) {
    params.ctx_type  = LLAMA_CONTEXT_TYPE_MTP;
    params.ctx_other = target;
    params.n_rs_seq  = 0;
    context          = open_context(model, params);

    common_params_speculative settings;
    settings.types                  = { COMMON_SPECULATIVE_TYPE_DRAFT_MTP };
    settings.draft.ctx_tgt          = target;
    settings.draft.ctx_dft          = context.get();
    settings.draft.n_max            = n_draft;
    settings.draft.backend_sampling = false;
    driver.reset(common_speculative_init(settings, params.n_seq_max));
    if (!driver) {
        throw std::runtime_error(with_logged_errors("its MTP head does not start"));
    }
    // The driver aborts if it is told of a rollback in a slot for which it has never drafted.
    for (uint32_t slot = 0; slot < params.n_seq_max; slot++) {
        if (draft_after(slot, 0, 0).empty()) {
            throw std::runtime_error(with_logged_errors("its MTP head makes no drafts"));
        }
    }
}

void Mtp::rewind(llama_seq_id slot, llama_pos position) {
    llama_memory_seq_rm(llama_get_memory(context.get()), slot, position, -1);
    std::vector<uint8_t> state;
    if (position == 0 && common_speculative_get_state(driver.get(), slot, state)) {
        // The driver pairs a token with the hidden state before it, and a first token has none.
        std::fill(state.begin(), state.end(), 0);
        common_speculative_set_state(driver.get(), slot, state);
    }
}

void Mtp::follow(const common_batch & batch) {
    if (!common_speculative_process(driver.get(), batch)) {
        throw std::runtime_error(with_logged_errors("the MTP head failed"));
    }
}

llama_tokens Mtp::draft(llama_seq_id slot, int row, llama_token token, llama_pos position) {
    common_speculative_accept(driver.get(), slot, row);
    return draft_after(slot, token, position);
}

llama_tokens Mtp::draft_after(llama_seq_id slot, llama_token token, llama_pos position) {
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
