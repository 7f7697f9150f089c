// Gives memory to a stage's own weights and caches, and to no others.
#pragma once

#include "ggml-cpp.h"
#include "support.h"

#include <memory>
#include <vector>

struct llama_model;

namespace stagemesh {

class Weights {
  public:
    // `extents` maps a tensor's name to its [path, offset, whether to read it now]. The others stay
    // placeholders.
    void load(llama_model & model, const json & extents, bool with_output);

  private:
    std::vector<std::shared_ptr<char>>   mappings;
    std::vector<ggml_backend_buffer_ptr> buffers;
};

// A device whose buffers take no memory. The whole graph is built before it is cut, so the caches
// of other stages' layers have to exist somewhere.
ggml_backend_dev_t nowhere();

}  // namespace stagemesh
