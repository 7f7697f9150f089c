// Gives memory to a stage's own weights and caches, and to no others.
#pragma once

#include "ggml-cpp.h"
#include "kernels/products/panels.h"
#include "support.h"

#include <memory>
#include <set>
#include <vector>

struct llama_model;

namespace stagemesh {

class Weights {
  public:
    // `extents` maps a tensor's name to its [path, offset, whether memory has room for it]. The others stay
    // placeholders.
    void load(llama_model & model, const json & extents, bool with_output);

    // Learns which weights a graph multiplies.
    void note(ggml_cgraph * graph);

    // Reads those that stay in their files. With `pack`, and memory for all, the kernels get a packed
    // copy of each that is multiplied, and its file's pages are let go.
    void read(bool pack, int threads);

  private:
    std::vector<ggml_tensor *>           unread;
    std::set<const ggml_tensor *>        multiplied;
    bool                                 all_fit = true;
    kernels::Panels                      panels;
    std::vector<std::shared_ptr<char>>   mappings;
    std::vector<ggml_backend_buffer_ptr> buffers;
};

// A device whose buffers take no memory. The whole graph is built before it is cut, so the caches
// of other stages' layers have to exist somewhere.
ggml_backend_dev_t nowhere();

}  // namespace stagemesh
