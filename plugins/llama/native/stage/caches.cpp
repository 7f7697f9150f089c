#include "caches.h"

#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsa.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache-msa.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-model.h"

namespace stagemesh {

// Moshi's cache slides though its hyperparameters do not say so.
static llama_swa_type sliding_type(const llama_model * model) {
    return model->arch == LLM_ARCH_MOSHI ? LLAMA_SWA_TYPE_STANDARD : model->hparams.swa_type;
}

bool has_slid_past(const llama_model * model, llama_pos earlier, llama_pos position) {
    return llama_hparams::is_masked_swa(model->hparams.n_swa, sliding_type(model), earlier, position);
}

Caches::Caches(const llama_context * context) {
    llama_memory_t memory = llama_get_memory(context);
    if (!memory) {
        return;
    }
    if (auto * hybrid = dynamic_cast<llama_memory_hybrid *>(memory)) {
        const auto * with_index = dynamic_cast<llama_memory_hybrid_idx *>(memory);
        indexed                 = with_index && with_index->get_mem_idx();
        recurrent               = hybrid->get_mem_recr();
        memory                  = hybrid->get_mem_attn();
    } else if (auto * hybrid = dynamic_cast<llama_memory_hybrid_iswa *>(memory)) {
        recurrent = hybrid->get_mem_recr();
        memory    = hybrid->get_mem_attn();
    }

    const bool slides = sliding_type(llama_get_model(context)) != LLAMA_SWA_TYPE_NONE;
    if (auto * state = dynamic_cast<llama_memory_recurrent *>(memory)) {
        recurrent = state;
    } else if (auto * plain = dynamic_cast<llama_kv_cache *>(memory)) {
        sliding = slides ? plain : nullptr;
    } else if (auto * both = dynamic_cast<llama_kv_cache_iswa *>(memory)) {
        sliding = both->get_swa();
    } else if (auto * both = dynamic_cast<llama_kv_cache_dsa_iswa *>(memory)) {
        sliding = both->get_swa();
        indexed = true;
    } else {
        indexed = dynamic_cast<llama_kv_cache_dsa *>(memory) || dynamic_cast<llama_kv_cache_msa *>(memory);
        opaque  = slides || !indexed;
    }
}

}  // namespace stagemesh
