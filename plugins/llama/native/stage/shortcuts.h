// Work that a finished graph can be spared, with no change to a bit, if it runs wholly on the CPU.
#pragma once

#include "ggml.h"

namespace stagemesh {

// Upstream gathers a recurrent state from the cache, updates the copy, and stores that back. Our
// kernels can update the cache itself: see `States` in kernels/recurrent.h.
void update_states_in_place(ggml_cgraph * graph);

// Skips what reaches no cache and no output, such as the last layer's attention to a prompt's chunk.
void skip_unread_nodes(ggml_cgraph * graph);

}  // namespace stagemesh
