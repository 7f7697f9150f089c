// llama.cpp's schema compiler and grammar sampler, one grammar at a time.
#include "json-schema-to-grammar.h"
#include "llama.h"

#include <cmath>
#include <vector>

static const llama_vocab * vocab;
static llama_sampler *     sampler;

extern "C" {

void load(const char * path) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    auto params       = llama_model_default_params();
    params.vocab_only = true;
    vocab             = llama_model_get_vocab(llama_model_load_from_file(path, params));
}

int compile(const char * schema) try {
    sampler = llama_sampler_init_grammar(vocab, json_schema_to_grammar(common_json::parse(schema)).c_str(), "root");
    return sampler != nullptr;
} catch (const std::exception &) {
    return false;
}

void restart() {
    llama_sampler_reset(sampler);
}

int take(llama_token token) {
    llama_token_data       one   = { token, 0, 0 };
    llama_token_data_array array = { &one, 1, -1, false };
    llama_sampler_apply(sampler, &array);
    if (one.logit == 0) {
        llama_sampler_accept(sampler, token);
    }
    return one.logit == 0;
}

void mask() {
    std::vector<llama_token_data> all;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        all.push_back({ token, 0, 0 });
    }
    llama_token_data_array array = { all.data(), all.size(), -1, false };
    llama_sampler_apply(sampler, &array);
}
}
