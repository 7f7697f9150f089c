// The parts of llama.cpp's memory that limit how far a slot can go back.
#pragma once

#include "llama.h"

class llama_kv_cache;
class llama_memory_recurrent;

namespace stagemesh {

struct Caches {
    llama_kv_cache *         sliding   = nullptr;  // the cells that leave a window
    llama_memory_recurrent * recurrent = nullptr;
    bool                     indexed   = false;    // attention reads a chosen few positions
    bool                     opaque    = false;    // it is of another kind, so nothing is known of it

    explicit Caches(const llama_context * context);
};

// Whether the token at `position` no longer sees the one at `earlier`, in a layer that slides.
bool has_slid_past(const llama_model * model, llama_pos earlier, llama_pos position);

}  // namespace stagemesh
