// Picks one sequence's tokens, at the last stage.
#pragma once

#include "draw.h"
#include "sampling.h"
#include "support.h"

namespace stagemesh {

class Sampler {
  public:
    // `opening` is a stagemesh.Opening.
    Sampler(llama_context * context, const json & opening);

    // The token after batch entry `index`, which is at `position`. The sampler takes it as given.
    llama_token pick(int index, llama_pos position);

    bool ends(llama_token token) const;

    bool wants_logprobs() const { return n_logprobs >= 0; }

    // [id, log probability] of the token, then of the likeliest tokens, before any sampling setting.
    json logprobs(int index, llama_token token) const;

  private:
    llama_context *       context;
    const llama_vocab *   vocab;
    std::unique_ptr<Draw> draw;
    common_sampler_ptr    chain;
    int                   n_logprobs;
    bool                  plain_greedy;
};

}  // namespace stagemesh
