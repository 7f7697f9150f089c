#include "slot.h"

#include "caches.h"
#include "llama-context.h"
#include "llama-kv-cache.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace stagemesh {

static constexpr llama_state_seq_flags WHOLE = 0, PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

// In a file, before each checkpoint.
struct CheckpointHeader {
    int32_t  number, position;
    uint64_t bytes;
};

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

    const bool restored = restore(position) || position == 0;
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

// Drops the checkpoints after `position`, and loads the one there, if there is one.
bool SlotCache::restore(llama_pos position) {
    bool found = false;
    for (auto it = checkpoints.begin(); it != checkpoints.end();) {
        if (it->second.position == position && !found) {
            set_state(context, id, PARTIAL, *it->second.state);
            found = true;
        }
        it = it->second.position > position ? checkpoints.erase(it) : std::next(it);
    }
    return found;
}

void SlotCache::checkpoint(int number, llama_pos position) {
    checkpoints.erase(number);
    checkpoints[number] = { position, std::make_shared<Bytes>(state_of(context, id, PARTIAL)) };
}

void SlotCache::clear() {
    for (llama_context * each : { context, attached }) {
        if (each) {
            llama_memory_seq_rm(llama_get_memory(each), id, -1, -1);
        }
    }
    if (journal) {
        journal->forget(id);
    }
    checkpoints.clear();
}

void SlotCache::fork(const SlotCache & source, llama_pos position) {
    clear();
    checkpoints = source.checkpoints;
    if (context->get_cparams().kv_unified) {
        llama_memory_seq_cp(llama_get_memory(context), source.id, id, 0, position);
        // State that is written in place, and cells that must be free to slide away, cannot stay shared.
        if (!restore(position) && Caches(context).recurrent) {
            throw std::runtime_error("slot " + std::to_string(source.id) + " has no checkpoint at " + std::to_string(position));
        }
    } else {
        set_state(context, id, WHOLE, state_of(context, source.id, WHOLE));
    }
    if (attached) {
        set_state(attached, id, WHOLE, state_of(attached, source.id, WHOLE));
    }
    rewind(position);
}

size_t SlotCache::write(const Put & put) const {
    size_t     bytes = write_state(context, id, WHOLE, put) + (attached ? write_state(attached, id, WHOLE, put) : 0);
    const auto add   = [&](const void * data, size_t size) {
        bytes += size;
        if (put) {
            put(data, size);
        }
    };
    const uint32_t count = checkpoints.size();
    add(&count, sizeof count);
    for (const auto & [number, saved] : checkpoints) {
        const CheckpointHeader header = { number, saved.position, saved.state->size() };
        add(&header, sizeof header);
        add(saved.state->data(), header.bytes);
    }
    return bytes;
}

void SlotCache::save(const std::string & path, llama_pos position) {
    rewind(std::min(position, llama_memory_seq_pos_max(llama_get_memory(context), id) + 1));
    const size_t bytes = write({});
    if (bytes > std::filesystem::file_size(path)) {
        throw std::runtime_error("there is no room for its " + std::to_string(bytes) + " bytes");
    }
    std::filesystem::resize_file(path, bytes);
    std::ofstream file(path, std::ios::binary | std::ios::in);
    write([&](const void * data, size_t size) { file.write(static_cast<const char *>(data), size); });
    if (!file.flush()) {
        throw std::runtime_error(std::string("it cannot be written: ") + strerror(errno));
    }
}

void SlotCache::load(const std::string & path, llama_pos position) {
    std::ifstream file(path, std::ios::binary);
    const Get     get = [&](void * data, size_t size) {
        if (!file.read(static_cast<char *>(data), size)) {
            throw std::runtime_error("its file is missing, or ends too soon");
        }
    };
    clear();
    try {
        read_state(context, id, WHOLE, get);
        if (attached) {
            read_state(attached, id, WHOLE, get);
        }
        uint32_t count;
        get(&count, sizeof count);
        for (CheckpointHeader header; count > 0; count--) {
            get(&header, sizeof header);
            const auto state = std::make_shared<Bytes>(header.bytes);
            get(state->data(), header.bytes);
            checkpoints[header.number] = { header.position, state };
        }
        rewind(position);
    } catch (...) {
        clear();
        throw;
    }
}

}  // namespace stagemesh
