#include "sampler.h"

#include "window.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stagemesh {

Sampler::Sampler(llama_context * context, const json & opening, const Alphabet * alphabet, DrySamplers & dry) :
    context(context), vocab(llama_model_get_vocab(llama_get_model(context))),
    chain(vocab, llama_n_ctx_seq(context), opening, dry) {
    const json & settings = opening.at("sampling");
    skipped               = opening.at("skipped");
    n_logprobs            = settings.at("logprobs").is_null() ? -1 : settings.at("logprobs").get<int>();
    if (const auto & given = opening.at("constraint").get_binary(); !given.empty()) {
        if (!alphabet) {
            throw std::runtime_error("a model with no vocabulary cannot follow a grammar");
        }
        constraint.emplace(*alphabet, json::parse(given.begin(), given.end()), settings.at("reasoning_budget"));
    }
    for (const llama_token token : opening.at("answer")) {
        accept(token);
    }
}

void Sampler::accept(llama_token token) {
    chain.accept(token);
    if (constraint) {
        constraint->accept(token);
    }
}

bool Sampler::ends(llama_token token) const {
    return llama_vocab_is_eog(vocab, token);
}

llama_token Sampler::pick(int index, llama_pos position) {
    const float *const logits = llama_get_logits_ith(context, index), *const edited = chain.edit(logits);
    const int n = llama_vocab_n_tokens(vocab);

    position += skipped;
    picked = chain.pick(edited, position, false);
    if (picked.token < 0 && Draw(0, 0, 1, 0, 0).pick(logits, n, position).token < 0) {
        throw NotFinite("the model's logits are not finite");
    }
    if (constraint && picked.token >= 0 && !constraint->allows(picked.token)) {
        masked.assign(edited, edited + n);
        constraint->mask(masked.data());
        picked = chain.pick(masked.data(), position, true);
    }
    if (picked.token < 0) {
        throw std::runtime_error("logit_bias and ignore_eos ban every token");
    }
    accept(picked.token);
    return picked.token;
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
