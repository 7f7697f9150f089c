// A drafter that reads the model's hidden states, and so runs beside the last stage: the model's own
// MTP head, or a side file of MTP, EAGLE-3 or the DFlash family. llama.cpp's driver runs them all.
#pragma once

#include "llama-cpp.h"
#include "llama-stage.h"
#include "speculative.h"
#include "weights.h"

namespace stagemesh {

class SideFile : llama_stage_i {
  public:
    // Loads it as `params` would the model that it drafts for. With null `extents`, only its shapes.
    SideFile(const std::string & header, json extents, llama_model_params params);

    llama_model * model() const { return loaded.get(); }

    std::set<std::string> leaves;  // the names of all that its graphs have read

    // The layers of `target` whose inputs it reads. Throws if it was made for another model.
    std::vector<int> taps(const llama_model & target) const;

  private:
    void               load_weights(llama_model & loading) override { weights.load(loading, extents, true); }
    ggml_backend_dev_t device(int, ggml_backend_dev_t planned) const override;
    void               edit_graph(llm_graph_result & result, const llm_graph_params &) override;

    const json      extents;
    bool            making_caches = true;
    Weights         weights;
    llama_model_ptr loaded;
};

// The drafter's own cache and buffers, for a target that was opened with `params`.
llama_context_ptr open_attached(llama_model * attached, llama_context * target, llama_context_params params);

class Attached {
  public:
    Attached(llama_model * attached, llama_context * target, const llama_context_params & params, int n_draft);

    // It has a cache of its own, which must see every batch that the model has.
    void rewind(llama_seq_id slot, llama_pos position);
    void follow(const common_batch & batch);

    // What should come after `token`, which was sampled after row `row` of the slot's last window.
    // That window had `size` tokens from `position` on.
    llama_tokens draft(llama_seq_id slot, llama_pos position, int size, int row, llama_token token);

    llama_context * cache() const { return context.get(); }

  private:
    void         fill_gap(llama_seq_id slot, llama_token token, llama_pos position);
    llama_tokens draft_after(llama_seq_id slot, llama_token token, llama_pos position);

    llama_context_ptr      context;
    common_speculative_ptr driver;
    std::vector<bool>      drafted;  // for each slot, whether it ever has
    std::vector<llama_pos> ends;     // for each slot, where its last batch ended
};

}  // namespace stagemesh
