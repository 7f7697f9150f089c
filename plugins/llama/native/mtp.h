// Drafts with the model's own multi-token prediction head, through llama.cpp's driver.
#pragma once

#include "llama-cpp.h"
#include "speculative.h"

namespace stagemesh {

class Mtp {
  public:
    Mtp(llama_model * model, llama_context * target, llama_context_params params, int n_draft);

    // The head has a cache of its own, which must see every batch that the model has.
    void rewind(llama_seq_id slot, llama_pos position);
    void follow(const common_batch & batch);

    // What should come after `token`, which was sampled for `position` after the window's `row`.
    llama_tokens draft(llama_seq_id slot, int row, llama_token token, llama_pos position);

    llama_context * cache() const { return context.get(); }

  private:
    llama_tokens draft_after(llama_seq_id slot, llama_token token, llama_pos position);

    llama_context_ptr      context;
    common_speculative_ptr driver;
};

}  // namespace stagemesh
