#include "slot.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace stagemesh {

static constexpr auto PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

void SlotCache::rewind(llama_pos position) {
    llama_memory_t  memory = llama_get_memory(context);
    const llama_pos held   = llama_memory_seq_pos_max(memory, id) + 1;
    const auto      refuse = [&](const char * why) {
        throw std::runtime_error("slot " + std::to_string(id) + " holds " + std::to_string(held) +
                                 " tokens, and cannot go on from " + std::to_string(position) + ": " + why);
    };
    if (position > held) {
        refuse("there is a gap");
    }
    if (position == held) {
        return;
    }

    for (auto it = checkpoints.begin(); it != checkpoints.end();) {
        const auto & [saved_at, state] = it->second;
        if (saved_at == position && !llama_state_seq_set_data_ext(context, state.data(), state.size(), id, PARTIAL)) {
            refuse("its checkpoint does not load");
        }
        it = saved_at > position ? checkpoints.erase(it) : std::next(it);
    }
    if (!llama_memory_seq_rm(memory, id, position, -1)) {
        refuse("its state does not roll back that far");
    }

    // A sliding window that has moved on gives wrong logits, not an error.
    const llama_model * model  = llama_get_model(context);
    const int           window = llama_model_n_swa(model);
    if (position > 0 && window > 0 && !llama_model_is_hybrid(model)) {
        const llama_pos oldest = llama_memory_seq_pos_min(memory, id);
        if (oldest < 0 || oldest > std::max(0, position - window + 1)) {
            refuse("its sliding window has moved on");
        }
    }
}

void SlotCache::save(int number, llama_pos position) {
    Checkpoint & checkpoint = checkpoints[number];
    checkpoint.position     = position;
    checkpoint.state.resize(llama_state_seq_get_size_ext(context, id, PARTIAL));
    llama_state_seq_get_data_ext(context, checkpoint.state.data(), checkpoint.state.size(), id, PARTIAL);
}

}  // namespace stagemesh
