#include "common.h"
#include "ggml-cpp.h"
#include "speculative.h"
#include "support.h"

#include <algorithm>

extern "C" {
#include "include/side_files.h"
}

using namespace stagemesh;

const char * sm_attached_kind(const char * header_path) {
    return guarded([&] {
        const gguf_context_ptr header(gguf_init_from_file(header_path, { true, nullptr }));
        const int64_t          key = header ? gguf_find_key(header.get(), "general.architecture") : -1;
        if (key < 0 || gguf_get_kv_type(header.get(), key) != GGUF_TYPE_STRING) {
            throw std::runtime_error(with_logged_errors("it names no architecture"));
        }
        const auto has = [&](const std::string & part) {
            for (int64_t i = 0; i < gguf_get_n_tensors(header.get()); i++) {
                if (std::string(gguf_get_tensor_name(header.get(), i)).find(part) != std::string::npos) {
                    return true;
                }
            }
            return false;
        };
        const std::string arch = gguf_get_val_str(header.get(), key);
        if (arch == "eagle3" || arch == "dflash") {
            return reply(has("markov_w1") ? "dspark" : arch);
        }
        return reply(arch == "gemma4-assistant" || (has(".nextn.") && !has("blk.0.")) ? "mtp" : "");
    });
}

const char * sm_upstream_drafts(const char * request) {
    return guarded([&] {
        const json    asked = json::parse(request);
        common_params params;
        params.model.path     = asked.at("model");
        params.n_ctx          = 512;
        params.n_parallel     = 1;
        params.n_gpu_layers   = 0;
        params.warmup         = false;
        params.fit_params     = false;
        params.no_extra_bufts = true;
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1;

        common_params_speculative & drafting = params.speculative;
        drafting.draft.mparams.path          = asked.at("attached");
        drafting.draft.n_max                 = asked.at("tokens");
        drafting.draft.p_min                 = 0;
        drafting.draft.backend_sampling      = false;
        drafting.types                       = common_speculative_types_from_gguf(drafting.draft.mparams.path);
        if (drafting.types.empty()) {
            drafting.types = { COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 };
        }

        json drafts = json::array();
        for (llama_tokens text : asked.at("texts")) {
            const auto    target = common_init_from_params(params);
            common_params own    = common_base_params_to_speculative(params);
            if (!target->context()) {
                throw std::runtime_error(with_logged_errors("llama.cpp cannot load the model"));
            }
            const auto attached     = common_speculative_init_from_params(own, target->model(), target->context());
            drafting.draft.ctx_tgt = target->context();
            drafting.draft.ctx_dft = attached->context();
            const common_speculative_ptr driver(common_speculative_init(drafting, 1));

            common_batch batch(target->context());
            for (size_t i = 0; i + 1 < text.size(); i++) {
                batch.add(text[i], i, 0, i + 2 == text.size());
            }
            if (!driver || llama_process(target->context(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0 ||
                !common_speculative_process(driver.get(), batch)) {
                throw std::runtime_error(with_logged_errors("llama.cpp cannot run the drafter"));
            }
            llama_tokens tokens;
            common_speculative_get_draft_params(driver.get(), 0) = { true, -1, batch.size(), text.back(), &text, &tokens };
            common_speculative_draft(driver.get());
            drafts.push_back(tokens);
        }
        return reply_json(drafts);
    });
}
