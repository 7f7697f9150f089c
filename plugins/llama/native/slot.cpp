#include "slot.h"

#include "caches.h"
#include "llama-kv-cache.h"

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

    bool restored = position == 0;
    for (auto it = checkpoints.begin(); it != checkpoints.end();) {
        const auto & [saved_at, state] = it->second;
        if (saved_at == position && !llama_state_seq_set_data_ext(context, state.data(), state.size(), id, PARTIAL)) {
            refuse("its checkpoint does not load");
        }
        restored |= saved_at == position;
        it = saved_at > position ? checkpoints.erase(it) : std::next(it);
    }
    if (journal && restored) {
        journal->forget(id);
    }
    if ((journal && !restored && !journal->rewind(context, id, position)) || !llama_memory_seq_rm(memory, id, position, -1)) {
        refuse("its state does not roll back that far");
    }

    // A sliding window that has moved on gives wrong logits, not an error.
    if (const llama_kv_cache * sliding = Caches(context).sliding) {
        const llama_pos oldest = sliding->seq_pos_min(id), lost = (oldest < 0 ? position : oldest) - 1;
        if (lost >= 0 && !has_slid_past(llama_get_model(context), lost, position)) {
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
