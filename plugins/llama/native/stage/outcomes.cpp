#include "outcomes.h"

#include <algorithm>

namespace stagemesh {

Outcomes::Outcomes(llama_context * context, const json & options, int slots, bool generates, Attached * attached) :
    context(context), options(options), attached(attached), slots(slots) {
    const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(context));
    if (generates && llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE) {
        alphabet.emplace(vocab, /* grammars kept = */ 4);
    }
}

// Samples as plain decoding would, and stops at the first token that the draft got wrong.
void Outcomes::verify(const Window & window, int first, json & outcome) {
    std::optional<Sampler> & sampler = slots[window.slot].sampler;
    if (!window.opening.is_null()) {
        sampler.emplace(context, window.opening, alphabet ? &*alphabet : nullptr, dry);
    }
    for (int row = window.size() - window.outputs; row < window.size(); row++) {
        const llama_pos   next  = window.position + row + 1;
        const llama_token token = sampler.value().pick(first + row, next);
        outcome["tokens"].push_back(token);
        if (window.floor >= 0) {
            outcome["chances"].push_back(sampler->chance());
        }
        if (sampler->wants_logprobs()) {
            outcome["logprobs"].push_back(sampler->logprobs(first + row, token));
        }
        if (sampler->ends(token)) {
            return;
        }
        if (row + 1 == window.size() || token != window.tokens[row + 1]) {
            if (const auto forced = options.at("drafts") ? sampler->forced() : llama_tokens(); !forced.empty()) {
                outcome["forced"] = forced;
            }
            if (attached && window.attached &&
                window.position + window.size() + options.at("attached_tokens").get<int>() < options.at("context")) {
                outcome["draft"] = attached->draft(window.slot, window.position, window.size(), row, token);
            }
            return;
        }
    }
}

// Whether to decode the outcome's last token too: for a lone stage, or a draft model that is sure enough.
bool Outcomes::goes_on(const Window & window, const json & outcome) const {
    if (outcome.contains("error") || outcome.contains("forced") || !outcome.contains("tokens")) {
        return false;
    }
    const json & tokens = outcome["tokens"];
    float        chance = 1;
    for (const float each : outcome.value("chances", json::array())) {
        chance *= each;
    }
    return int(tokens.size()) < window.ahead && chance >= window.floor && !slots[window.slot].sampler->ends(tokens.back());
}

// Each pass decodes one more token of every window that goes on.
void Outcomes::go_ahead(const std::vector<Window> & windows, json & outcomes, const Forward & forward) {
    while (true) {
        std::vector<Window> steps;
        std::vector<json *> owners;
        for (json & outcome : outcomes) {
            const auto own    = [&](const Window & each) { return each.slot == outcome["slot"]; };
            const auto window = std::find_if(windows.begin(), windows.end(), own);
            if (goes_on(*window, outcome)) {
                Window & step = steps.emplace_back();
                step.slot     = window->slot;
                step.position = window->position + window->size() - window->outputs + outcome["tokens"].size();
                step.tokens   = { outcome["tokens"].back() };
                step.outputs  = 1;
                step.floor    = window->floor;
                step.lag      = window->lag;
                step.adapters = window->adapters;
                owners.push_back(&outcome);
            }
        }
        if (steps.empty()) {
            return;
        }
        forward(steps);
        for (size_t row = 0; row < steps.size(); row++) {
            add(steps[row], row, *owners[row]);
        }
    }
}

int Outcomes::candidates(const std::vector<Window> & windows) const {
    int most = 0;
    for (const Window & window : windows) {
        const std::optional<Sampler> & sampler = slots.at(window.slot).sampler;
        const int own = window.outputs == 0 ? 1 : sampler && window.opening.is_null() && window.floor < 0 ? sampler->candidates() : 0;
        if (own == 0) {
            return 0;
        }
        most = std::max(most, own);
    }
    return most;
}

void Outcomes::pool(const Window & window, int first, json & outcome) {
    Pool & own = slots[window.slot].pool;
    own.add(context, window, slots.size(), first);
    if (window.outputs > 0) {
        outcome["embedding"] = own.vectors();
    }
}

void Outcomes::add(const Window & window, int first, json & outcome) {
    try {
        window.embed ? pool(window, first, outcome) : verify(window, first, outcome);
    } catch (const std::exception & error) {
        outcome["error"]      = error.what();
        outcome["not_finite"] = dynamic_cast<const NotFinite *>(&error) != nullptr;
    }
}

json Outcomes::of(const std::vector<Window> & windows, const Forward & forward) {
    json outcomes = json::array();
    int  first    = 0;
    for (const Window & window : windows) {
        json outcome = { { "slot", window.slot } };
        add(window, first, outcome);
        outcomes.push_back(std::move(outcome));
        first += window.size();
    }
    go_ahead(windows, outcomes, forward);
    return outcomes;
}

}  // namespace stagemesh
