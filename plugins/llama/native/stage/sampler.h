// Picks one sequence's tokens, at the last stage.
#pragma once

#include "chain.h"
#include "grammar/constraint.h"
#include "support.h"

namespace stagemesh {

class Sampler {
  public:
    // `opening` is a stagemesh.Opening. Only one with a constraint needs an alphabet.
    Sampler(llama_context * context, const json & opening, const Alphabet * alphabet, DrySamplers & dry);

    // The token after batch entry `index`, which is at `position`. The sampler takes it as given.
    llama_token pick(int index, llama_pos position);

    // How sure a proposer may be of the token that it has just picked.
    float chance() const { return picked.chance; }

    // The tokens that its constraint forces after the last one that it picked.
    std::vector<llama_token> forced() { return constraint ? constraint->forced() : std::vector<llama_token>(); }

    bool ends(llama_token token) const;

    bool wants_logprobs() const { return n_logprobs >= 0; }

    // [id, log probability] of the token, then of the likeliest tokens, before any sampling setting.
    json logprobs(int index, llama_token token) const;

    // How many of the highest logits decide a pick. 0 if any may.
    int candidates() const { return !constraint && !wants_logprobs() ? chain.candidates() : 0; }

  private:
    void accept(llama_token token);

    llama_context *           context;
    const llama_vocab *       vocab;
    Chain                     chain;
    std::optional<Constraint> constraint;
    int                       n_logprobs;
    llama_pos                 skipped;
    Draw::Pick                picked = {};
    std::vector<float>        masked;
};

}  // namespace stagemesh
