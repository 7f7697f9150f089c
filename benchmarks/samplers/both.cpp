// Our chain of samplers, and the one that llama-server makes of the same settings, without their draws.
#include "sampling.h"
#include "stage/chain.h"

#include <algorithm>
#include <cmath>

using stagemesh::json;

static llama_model *                   model;
static std::optional<stagemesh::Chain> ours;
static common_sampler_ptr              theirs;

static void spread(const llama_token_data_array & tokens, float * logits, int size) {
    std::fill_n(logits, size, -INFINITY);
    std::for_each_n(tokens.data, tokens.size, [&](const llama_token_data & token) { logits[token.id] = token.logit; });
}

extern "C" {

void load(const char * path) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    auto params       = llama_model_default_params();
    params.vocab_only = true;
    model             = llama_model_load_from_file(path, params);
}

// Takes a stagemesh.Opening, and all of the prompt.
void start(const char * text, const llama_token * prompt, int length, int context) {
    static stagemesh::DrySamplers dry;
    const json opening = json::parse(text), &given = opening.at("sampling");
    ours.emplace(llama_model_get_vocab(model), context, opening, dry);

    const auto window = [&](const char * name) { return given.at(name) < 0 ? context : given.at(name).get<int>(); };
    common_params_sampling params;
    params.temp               = given.at("temperature");
    params.top_k              = given.at("top_k");
    params.top_p              = given.at("top_p");
    params.min_p              = given.at("min_p");
    params.min_keep           = given.at("min_keep");
    params.typ_p              = given.at("typical_p");
    params.top_n_sigma        = given.at("top_n_sigma");
    params.xtc_probability    = given.at("xtc_probability");
    params.xtc_threshold      = given.at("xtc_threshold");
    params.dynatemp_range     = given.at("dynatemp_range");
    params.dynatemp_exponent  = given.at("dynatemp_exponent");
    params.penalty_repeat     = given.at("repeat_penalty");
    params.penalty_last_n     = window("repeat_last_n");
    params.dry_multiplier     = given.at("dry_multiplier");
    params.dry_base           = given.at("dry_base");
    params.dry_allowed_length = given.at("dry_allowed_length");
    params.dry_penalty_last_n = window("dry_penalty_last_n");
    given.at("dry_sequence_breakers").get_to(params.dry_sequence_breakers);
    if (const std::string order = given.at("order"); order.find('i') == std::string::npos) {  // else llama.cpp's usual one
        params.samplers = common_sampler_types_from_chars(order);
    }
    theirs.reset(common_sampler_init(model, params));
    llama_sampler * steps = common_sampler_get(theirs.get());
    llama_sampler_free(llama_sampler_chain_remove(steps, llama_sampler_chain_n(steps) - 1));
    std::for_each_n(prompt, length, [](llama_token token) { common_sampler_accept(theirs.get(), token, false); });
}

// What each leaves of these logits. Then both are told that `next` was drawn.
void step(const float * logits, float * our_logits, float * their_logits, llama_token next) {
    const int size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    spread(ours->keep(ours->edit(logits), 0, false), our_logits, size);
    ours->accept(next);

    std::vector<llama_token_data> all;
    for (llama_token token = 0; token < size; token++) {
        all.push_back({ token, logits[token], 0 });
    }
    llama_token_data_array tokens = { all.data(), all.size(), -1, false };
    llama_sampler_apply(common_sampler_get(theirs.get()), &tokens);
    spread(tokens, their_logits, size);
    common_sampler_accept(theirs.get(), next, true);
}
}
