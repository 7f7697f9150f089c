#include "chain.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>

namespace stagemesh {

// llama.cpp's infill sampler compares each candidate with every other.
static constexpr int INFILL_TOKENS = 256;

static constexpr size_t DRY_KEPT = 4;

// Past this many, a follower may as well send all its logits as find the best.
static constexpr int MOST_CANDIDATES = 1024;

llama_sampler * DrySamplers::make(const llama_vocab * vocab, const json & settings, int window) {
    const json key = json::array({ settings.at("dry_multiplier"), settings.at("dry_base"), settings.at("dry_allowed_length"),
                                   window, settings.at("dry_sequence_breakers") });
    if (const auto known = std::find_if(made.begin(), made.end(), [&](const auto & each) { return each.first == key; });
        known != made.end()) {
        made.splice(made.begin(), made, known);
    } else {
        std::vector<const char *> breakers;
        for (const json & each : key[4]) {
            breakers.push_back(each.get_ref<const std::string &>().c_str());
        }
        made.emplace_front(key, llama_sampler_init_dry(vocab, key[0], key[1], key[2], window, breakers.data(), breakers.size()));
        made.resize(std::min(made.size(), DRY_KEPT));
    }
    return llama_sampler_clone(made.front().second.get());
}

// The letters of the steps that would change anything, in their order.
static std::string active_steps(const json & settings) {
    const auto is = [&](const char * name, double off) { return settings.at(name) != off; };

    const std::map<char, bool> active = {
        { 'e', is("repeat_penalty", 1) || is("frequency_penalty", 0) || is("presence_penalty", 0) },
        { 'd', is("dry_multiplier", 0) && is("dry_penalty_last_n", 0) },
        { 's', settings.at("top_n_sigma") > 0 },
        { 'k', is("top_k", 0) },
        { 'y', is("typical_p", 1) },
        { 'p', is("top_p", 1) },
        { 'm', is("min_p", 0) },
        { 'x', is("xtc_probability", 0) },
        { 'i', settings.at("infill").get<bool>() },
        { 't', is("temperature", 1) || is("dynatemp_range", 0) },
    };
    std::string steps;
    for (const char letter : settings.at("order").get<std::string>()) {
        steps.append(active.at(letter), letter);
    }
    return steps;
}

Chain::Chain(const llama_vocab * vocab, int context_size, const json & opening, DrySamplers & dry) :
    vocab(vocab), size(llama_vocab_n_tokens(vocab)), context_size(context_size), is_seen(size) {
    const json & settings = opening.at("sampling");
    std::string  steps    = active_steps(settings);
    const auto   take     = [&](char letter) { return !steps.empty() && steps[0] == letter && (steps.erase(0, 1), true); };

    add_biases(settings);
    for (; !steps.empty() && (steps[0] == 'e' || steps[0] == 'd'); steps.erase(0, 1)) {
        add(steps[0], opening, dry, penalties);
    }
    const bool  plain = settings.at("min_keep") <= 1;
    const int   top_k = take('k') ? settings.at("top_k").get<int>() : 0;
    const float top_p = plain && take('p') ? settings.at("top_p").get<float>() : 1;
    const float min_p = plain && take('m') ? settings.at("min_p").get<float>() : 0;

    float temperature = 1;
    if (!steps.empty() && steps.back() == 't' && settings.at("dynatemp_range") == 0) {
        temperature = settings.at("temperature");
        steps.pop_back();
    }
    for (const char letter : steps) {
        add(letter, opening, dry, later);
    }
    first.emplace(later.empty() ? temperature : 1, top_k, top_p, min_p, settings.at("seed"));
    last.emplace(temperature, 0, 1, 0, settings.at("seed"));
    xtc_probability = settings.at("xtc_probability");
    centres         = settings.at("dynatemp_range") != 0 && steps.find('e', steps.find('t')) == std::string::npos;
    for (const llama_token token : opening.at("before")) {
        note(token);
    }
}

void Chain::add_biases(const json & settings) {
    for (const json & pair : settings.at("logit_bias")) {
        biases.push_back({ pair[0], pair[1] });
    }
    for (llama_token token = 0, banned = settings.at("ignore_eos").get<bool>() ? size : 0; token < banned; token++) {
        if (llama_vocab_is_eog(vocab, token)) {
            biases.push_back({ token, -INFINITY });
        }
    }
    int32_t             count      = 0;
    const llama_token * suppressed = llama_vocab_get_suppress_tokens(vocab, &count);
    std::for_each_n(suppressed, count, [&](llama_token token) { biases.push_back({ token, -INFINITY }); });
    for (const llama_logit_bias & each : biases) {
        lowered += each.bias > 0 ? INFINITY : 1;
    }
}

void Chain::add(char letter, const json & opening, DrySamplers & dry, std::vector<Step> & steps) {
    const json & settings = opening.at("sampling");
    const size_t least    = settings.at("min_keep");
    const auto   append   = [&](llama_sampler * sampler) { steps.push_back({ letter, llama_sampler_ptr(sampler) }); };
    const auto   window   = [&](const char * name) {
        const int tokens = settings.at(name);
        return tokens < 0 ? context_size : std::min(tokens, context_size);
    };
    const auto append_after_prompt = [&](llama_sampler * sampler) {
        append(sampler);
        for (const llama_token token : opening.at("before")) {
            llama_sampler_accept(sampler, token);
        }
    };
    switch (letter) {
        case 'e': {
            // As in llama.cpp, repeats are counted in a window that reaches into the prompt. As with OpenAI,
            // frequency and presence are counted in the whole answer, and nowhere else.
            const float repeat = settings.at("repeat_penalty"), frequency = settings.at("frequency_penalty"),
                        presence = settings.at("presence_penalty");
            append_after_prompt(llama_sampler_init_penalties(size, window("repeat_last_n"), repeat, 0, 0));
            append(llama_sampler_init_penalties(size, context_size, 1, frequency, presence));
            lowered += repeat < 1 || frequency != 0 || presence != 0 ? INFINITY : window("repeat_last_n");
            return;
        }
        case 'd':
            lowered += window("dry_penalty_last_n");
            return append_after_prompt(dry.make(vocab, settings, window("dry_penalty_last_n")));
        case 's':
            return append(llama_sampler_init_top_n_sigma(settings.at("top_n_sigma")));
        case 'k':
            return append(llama_sampler_init_top_k(settings.at("top_k")));
        case 'y':
            return append(llama_sampler_init_typical(settings.at("typical_p"), least));
        case 'p':
            return append(llama_sampler_init_top_p(settings.at("top_p"), least));
        case 'm':
            return append(llama_sampler_init_min_p(settings.at("min_p"), least));
        case 'x':  // `pick` decides when it applies. A threshold of 0 would leave only a token that has no chance.
            return append(llama_sampler_init_xtc(1, std::max(settings.at("xtc_threshold").get<float>(), FLT_MIN), least, 0));
        case 'i':
            append(llama_sampler_init_top_k(INFILL_TOKENS));
            return append(llama_sampler_init_infill(vocab));
        case 't':
            return append(llama_sampler_init_temp_ext(settings.at("temperature"), settings.at("dynatemp_range"),
                                                      settings.at("dynatemp_exponent")));
    }
}

void Chain::note(llama_token token) {
    if (!is_seen.at(token)) {
        is_seen[token] = true;
        seen.push_back(token);
    }
}

void Chain::accept(llama_token token) {
    note(token);
    for (const auto * steps : { &penalties, &later }) {
        for (const Step & step : *steps) {
            llama_sampler_accept(step.sampler.get(), token);
        }
    }
}

int Chain::candidates() const {
    const int best = first->candidates();
    return best && best + lowered <= MOST_CANDIDATES ? best + lowered : 0;
}

void Chain::apply(const Step & step, llama_token_data_array & tokens) const {
    const auto each = [&](auto change) { std::for_each_n(tokens.data, tokens.size, change); };
    if (step.letter == 't' && centres) {  // or a temperature near 0 would make several logits infinite
        float highest = -INFINITY;
        each([&](llama_token_data & token) { highest = std::max(highest, token.logit); });
        each([&](llama_token_data & token) { token.logit -= highest; });
    }
    llama_sampler_apply(step.sampler.get(), &tokens);
    if (step.letter == 'd') {  // its penalty can overflow, and must not ban the one token that a grammar allows
        each([](llama_token_data & token) { token.logit = std::max(token.logit, -FLT_MAX); });
    }
}

const float * Chain::edit(const float * logits) {
    if (biases.empty() && penalties.empty()) {
        return logits;
    }
    edited.assign(logits, logits + size);
    for (const llama_logit_bias & each : biases) {
        edited.at(each.token) += each.bias;
    }
    kept.clear();
    for (const llama_token token : seen) {
        if (edited[token] > -INFINITY) {
            kept.push_back({ token, edited[token], 0 });
        }
    }
    llama_token_data_array tokens = { kept.data(), kept.size(), -1, false };
    for (const Step & step : penalties) {
        apply(step, tokens);
    }
    for (const llama_token_data & token : kept) {
        edited[token.id] = token.logit;
    }
    return edited.data();
}

llama_token_data_array Chain::keep(const float * logits, llama_pos position, bool masked) {
    first->keep(logits, size, kept);
    llama_token_data_array tokens = { kept.data(), kept.size(), -1, false };
    for (const Step & step : later) {
        const bool skipped = step.letter == 'x' ? first->dice(position) >= xtc_probability : step.letter == 'i' && masked;
        if (tokens.size > 0 && !skipped) {
            apply(step, tokens);
        }
    }
    return tokens;
}

Draw::Pick Chain::pick(const float * logits, llama_pos position, bool masked) {
    if (later.empty()) {
        return first->pick(logits, size, position);
    }
    const llama_token_data_array tokens = keep(logits, position, masked);
    drawn.assign(size, -INFINITY);
    std::for_each_n(tokens.data, tokens.size, [&](const llama_token_data & token) { drawn.at(token.id) = token.logit; });
    return last->pick(drawn.data(), size, position);
}

}  // namespace stagemesh
