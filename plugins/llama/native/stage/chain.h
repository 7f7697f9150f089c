// From logits to a token, by llama.cpp's samplers in the order that a request gives.
//
// A window samples once for each of its tokens, and upstream's samplers visit every candidate. So
// each is given few: penalties at the start only the tokens that the text has had, and later steps
// only those that the draw's own top-k, top-p and min-p have left.
#pragma once

#include "draw.h"
#include "llama-cpp.h"
#include "support.h"

#include <list>
#include <optional>

namespace stagemesh {

// Making a DRY sampler spells the whole vocabulary, so the latest are kept and copied.
class DrySamplers {
  public:
    llama_sampler * make(const llama_vocab * vocab, const json & settings, int window);

  private:
    std::list<std::pair<json, llama_sampler_ptr>> made;  // latest first
};

class Chain {
  public:
    // `opening` is a stagemesh.Opening. The chain has then had its `before`, but not its `answer`.
    Chain(const llama_vocab * vocab, int context_size, const json & opening, DrySamplers & dry);

    // The logits after the biases and the penalties at the start. They last until the next call.
    const float * edit(const float * logits);

    // What the other steps leave to draw from. Once a grammar has `masked` the logits, none may add a token.
    llama_token_data_array keep(const float * logits, llama_pos position, bool masked);

    // One of those tokens.
    Draw::Pick pick(const float * logits, llama_pos position, bool masked);

    void accept(llama_token token);

    // How many of the highest logits decide a pick. 0 if any may.
    int candidates() const;

  private:
    struct Step {
        char              letter;  // llama.cpp's
        llama_sampler_ptr sampler;
    };

    void add_biases(const json & settings);
    void add(char letter, const json & opening, DrySamplers & dry, std::vector<Step> & steps);
    void note(llama_token token);
    void apply(const Step & step, llama_token_data_array & tokens) const;

    const llama_vocab * const     vocab;
    const int                     size, context_size;
    std::vector<llama_logit_bias> biases;
    std::vector<Step>             penalties;  // those at the start
    std::optional<Draw>           first;      // the filters after them and, with no later steps, the draw
    std::vector<Step>             later;
    std::optional<Draw>           last;

    double xtc_probability = 0;
    bool   centres         = false;  // whether the dynamic temperature may be given logits that are shifted
    double lowered         = 0;      // the most logits that `edit` changes, or infinity if it may raise one

    std::vector<bool>             is_seen;
    std::vector<llama_token>      seen;
    std::vector<float>            edited, drawn;
    std::vector<llama_token_data> kept;
};

}  // namespace stagemesh
