// Writes a tiny model, with weights of zero, of each architecture that llama.cpp's own test knows.
// That test is a program and not a library, so it is included whole.
#define main upstream_main
#include "tests/test-llama-archs.cpp"
#undef main

static void fill_with_zeros(ggml_tensor * tensor, void *) {
    ggml_backend_tensor_memset(tensor, 0, 0, ggml_nbytes(tensor));
}

// Six layers show a pattern of layer kinds more than once. A few have settings for exactly four.
static llama_model_ptr make_model(llm_arch arch, bool moe) {
    for (const uint32_t layers : { 6, 4 }) {
        const gguf_context_ptr keys = get_gguf_ctx(arch, moe, layers);
        if (auto * model = llama_model_init_from_user(keys.get(), fill_with_zeros, nullptr, llama_model_default_params())) {
            return llama_model_ptr(model);
        }
    }
    throw std::runtime_error(std::string("llama.cpp cannot make a model of ") + llama_arch_name(arch));
}

// usage: generate-architectures MODELS_FOLDER BACKENDS_FOLDER
int main(int, char ** argv) {
    const std::string folder = argv[1];
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_load_all_from_path(argv[2]);
    for (const llm_arch arch : llama_arch_all()) {
        const bool needs_another = arch == LLM_ARCH_EAGLE3 || arch == LLM_ARCH_DFLASH || arch == LLM_ARCH_GEMMA4_ASSISTANT;
        if (!arch_supported(arch) || !llama_arch_supports_save(arch) || needs_another) {
            continue;
        }
        for (const bool moe : { false, true }) {
            if (moe ? !moe_implemented(arch) : moe_mandatory(arch)) {
                continue;
            }
            const std::string name  = llama_arch_name(arch) + std::string(moe ? ".moe" : ".dense");
            const auto        model = make_model(arch, moe);
            llama_model_save_to_file(model.get(), (folder + "/" + name + ".gguf").c_str());
        }
    }
}
