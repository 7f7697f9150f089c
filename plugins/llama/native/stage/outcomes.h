// What the last stage makes of a frame that it has computed: each window's tokens, or its vectors.
#pragma once

#include "attached.h"
#include "pooling.h"
#include "sampler.h"
#include "window.h"

#include <functional>
#include <optional>

namespace stagemesh {

class Outcomes {
  public:
    // Computes another frame, on a stage that is the whole model.
    using Forward = std::function<void(const std::vector<Window> &)>;

    // `options` are a stagemesh.StageOptions. `attached` may be null.
    Outcomes(llama_context * context, const json & options, int slots, bool generates, Attached * attached);

    // A stagemesh.Outcome for each window that has tokens.
    json of(const std::vector<Window> & windows, const Forward & forward);

    void end_answer(int slot) { slots.at(slot).sampler.reset(); }

    // How many of each row's highest logits decide these windows' outcomes. 0 if any may.
    int candidates(const std::vector<Window> & windows) const;

  private:
    struct Slot {
        std::optional<Sampler> sampler;
        Pool                   pool;
    };

    // Each adds to `outcome`. `first` is the window's first row in the frame.
    void add(const Window & window, int first, json & outcome);
    void verify(const Window & window, int first, json & outcome);
    void pool(const Window & window, int first, json & outcome);

    bool goes_on(const Window & window, const json & outcome) const;
    void go_ahead(const std::vector<Window> & windows, json & outcomes, const Forward & forward);

    llama_context * const   context;
    const json              options;
    Attached * const        attached;
    std::optional<Alphabet> alphabet;  // made at once, so that no frame waits for it
    DrySamplers             dry;
    std::vector<Slot>       slots;
};

}  // namespace stagemesh
