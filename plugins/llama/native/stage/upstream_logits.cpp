#include "common.h"
#include "support.h"

#include <vector>

extern "C" {
#include "include/adapters.h"
}

using namespace stagemesh;

const char * sm_upstream_logits(const char * request) {
    return guarded([&] {
        const auto checked = [](auto result) {
            return result ? result : throw std::runtime_error(with_logged_errors("llama.cpp cannot run it"));
        };
        const json         asked     = json::parse(request);
        ggml_backend_dev_t no_gpus[] = { nullptr };
        llama_model_params loading   = llama_model_default_params();
        loading.devices              = no_gpus;
        loading.use_extra_bufts      = false;
        const llama_model_ptr model(checked(llama_model_load_from_file(asked.at("model").get<std::string>().c_str(), loading)));

        std::vector<llama_adapter_lora *> adapters;  // which the model frees
        std::vector<float>                scales;
        for (const json & given : asked.at("adapters")) {
            adapters.push_back(checked(llama_adapter_lora_init(model.get(), given.at(0).get<std::string>().c_str())));
            scales.push_back(given.at(1));
        }
        llama_context_params running = llama_context_default_params();
        running.n_ctx = running.n_batch = running.n_ubatch = 256;
        running.n_threads = running.n_threads_batch = 1;
        const llama_context_ptr context(checked(llama_init_from_model(model.get(), running)));
        llama_set_adapters_lora(context.get(), adapters.data(), adapters.size(), scales.data());

        const llama_tokens tokens = asked.at("tokens");
        common_batch       batch(context.get());
        for (size_t i = 0; i < tokens.size(); i++) {
            batch.add(tokens[i], i, 0, true);  // or some architectures would give the first token's
        }
        checked(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0);
        const float * logits = checked(llama_get_logits_ith(context.get(), -1));
        return reply_json(std::vector<float>(logits, logits + llama_vocab_n_tokens(llama_model_get_vocab(model.get()))));
    });
}
