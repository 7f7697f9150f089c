#include "sampler.h"

#include "window.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stagemesh {

// llama.cpp's infill sampler compares each candidate with every other.
static constexpr int INFILL_TOKENS = 256;

llama_sampler * Sampler::LastStep::link() {
    static llama_sampler_i interface = [] {
        llama_sampler_i own = {};
        own.apply = [](llama_sampler * self, llama_token_data_array * all) { ((LastStep *) self->ctx)->apply(*all); };
        return own;
    }();
    return llama_sampler_init(&interface, this);
}

void Sampler::LastStep::apply(llama_token_data_array & candidates) {
    llama_token_data *const first = candidates.data, *const end = first + candidates.size;
    std::fill(logits.begin(), logits.end(), -INFINITY);
    std::for_each(first, end, [&](const llama_token_data & each) { logits[each.id] = each.logit; });
    picked              = draw.pick(logits.data(), logits.size(), position);
    const auto * found  = std::find_if(first, end, [&](const llama_token_data & each) { return each.id == picked.token; });
    candidates.selected = found == end ? 0 : found - first;
}

Sampler::Sampler(llama_context * context, const json & opening, const Alphabet * alphabet) :
    context(context), vocab(llama_model_get_vocab(llama_get_model(context))) {
    const json & settings    = opening.at("sampling");
    const float  temperature = settings.at("temperature");
    skipped                  = opening.at("skipped");
    n_logprobs               = settings.at("logprobs").is_null() ? -1 : settings.at("logprobs").get<int>();
    const bool   infill      = settings.value("infill", false);
    const int    top_k       = settings.at("top_k");
    const float  top_p = settings.at("top_p"), min_p = settings.at("min_p");
    last = std::make_unique<LastStep>(LastStep{
        infill ? Draw(temperature, 0, 1, 0, settings.at("seed")) : Draw(temperature, top_k, top_p, min_p, settings.at("seed")),
        std::vector<float>(llama_vocab_n_tokens(vocab)), 0, {} });

    common_params_sampling params;
    params.no_perf  = true;
    params.samplers = {};
    for (const json & pair : settings.at("logit_bias")) {
        params.logit_bias.push_back({ pair[0], pair[1] });
    }
    for (llama_token token = 0; settings.at("ignore_eos") && token < llama_vocab_n_tokens(vocab); token++) {
        if (ends(token)) {
            params.logit_bias.push_back({ token, -INFINITY });
        }
    }
    if (const auto & given = opening.at("constraint").get_binary(); !given.empty()) {
        if (!alphabet) {
            throw std::runtime_error("a model with no vocabulary cannot follow a grammar");
        }
        constraint.emplace(*alphabet, json::parse(given.begin(), given.end()), settings.at("reasoning_budget"));
    }

    int32_t n_suppressed = 0;
    llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    const float repeat = settings.at("repeat_penalty"), frequency = settings.at("frequency_penalty"),
                presence  = settings.at("presence_penalty");
    const bool  penalties = repeat != 1 || frequency != 0 || presence != 0;
    unedited = !penalties && !infill && params.logit_bias.empty() && !n_suppressed;

    chain.reset(common_sampler_init(llama_get_model(context), params));
    llama_sampler * steps = common_sampler_get(chain.get());
    llama_sampler_free(llama_sampler_chain_remove(steps, llama_sampler_chain_n(steps) - 1));  // upstream's draw
    // As in llama.cpp, repeats are counted in a window that reaches into the prompt. As with OpenAI,
    // frequency and presence are counted in the whole answer, and nowhere else.
    const int32_t size = llama_vocab_n_tokens(vocab), all = llama_n_ctx_seq(context), window = settings.at("repeat_last_n");
    llama_sampler_chain_add(steps, llama_sampler_init_penalties(size, window < 0 ? all : std::min(window, all), repeat, 0, 0));
    for (const llama_token token : opening.at("before")) {
        llama_sampler_accept(steps, token);
    }
    llama_sampler_chain_add(steps, llama_sampler_init_penalties(size, all, 1, frequency, presence));
    if (infill) {  // it comes between the filters and the draw, so the filters are llama.cpp's too
        llama_sampler_chain_add(steps, llama_sampler_init_top_k(top_k ? std::min(top_k, INFILL_TOKENS) : INFILL_TOKENS));
        llama_sampler_chain_add(steps, llama_sampler_init_top_p(top_p, 0));
        llama_sampler_chain_add(steps, llama_sampler_init_min_p(min_p, 0));
        llama_sampler_chain_add(steps, llama_sampler_init_infill(vocab));
    }
    llama_sampler_chain_add(steps, last->link());
    for (const llama_token token : opening.at("answer")) {
        accept(token);
    }
}

void Sampler::accept(llama_token token) {
    common_sampler_accept(chain.get(), token, true);
    if (constraint) {
        constraint->accept(token);
    }
}

bool Sampler::ends(llama_token token) const {
    return llama_vocab_is_eog(vocab, token);
}

llama_token Sampler::pick(int index, llama_pos position) {
    const float * logits = llama_get_logits_ith(context, index);
    const int     n      = llama_vocab_n_tokens(vocab);

    last->position = position += skipped;
    last->picked   = last->draw.pick(logits, n, position);
    if (last->picked.token < 0) {
        throw NotFinite("the model's logits are not finite");
    }
    if (!unedited) {
        common_sampler_sample(chain.get(), context, index);
    }
    if (constraint && last->picked.token >= 0 && !constraint->allows(last->picked.token)) {
        if (unedited) {
            last->logits.assign(logits, logits + n);
        }
        constraint->mask(last->logits.data());
        last->picked = last->draw.pick(last->logits.data(), n, position);
    }
    if (last->picked.token < 0) {
        throw std::runtime_error("logit_bias and ignore_eos ban every token");
    }
    accept(last->picked.token);
    return last->picked.token;
}

json Sampler::logprobs(int index, llama_token token) const {
    const float *            logits = llama_get_logits_ith(context, index);
    std::vector<llama_token> ids(llama_vocab_n_tokens(vocab));
    std::iota(ids.begin(), ids.end(), 0);

    const float highest = *std::max_element(logits, logits + ids.size());
    double      total   = 0;
    for (const llama_token id : ids) {
        total += std::exp(logits[id] - highest);
    }
    const auto entry = [&](llama_token id) {
        return json::array({ id, std::max(logits[id] - highest - std::log(total), -9999.0) });  // JSON has no infinity
    };

    const auto top = ids.begin() + std::min<size_t>(n_logprobs, ids.size());
    std::partial_sort(ids.begin(), top, ids.end(), [&](llama_token a, llama_token b) { return logits[a] > logits[b]; });
    json entries = json::array({ entry(token) });
    std::transform(ids.begin(), top, std::back_inserter(entries), entry);
    return entries;
}

}  // namespace stagemesh
