// Learns a model's `Scheme` from the survey's graphs, and says what it costs.
#pragma once

#include "../levels.h"
#include "division.h"

namespace stagemesh {

class Divider {
  public:
    bool                  divides_caches = true;
    std::set<std::string> stored;  // the weights of the file. llama.cpp makes some constants of its own.
    std::set<std::string> whole;  // weights and caches that are never divided

    // True if the scheme has changed, so that earlier graphs must be seen again.
    bool learn(ggml_cgraph * graph, int64_t vocabulary);

    // For the graph of one token. See `Dividing` in stagemesh_llama/stage/sharing.py.
    json describe(ggml_cgraph * graph, const ggml_tensor * logits, const Levels & levels, int n_layer);

  private:
    void choose_weights(ggml_cgraph * graph, int64_t vocabulary);
    bool choose_caches(ggml_cgraph * graph, const Division & division);
    bool keep_whole(const ggml_tensor * tensor);

    Scheme                         scheme;
    std::map<std::string, int64_t> matrices;
};

// The bytes of weights that a product reads for one token.
size_t work_of(const ggml_tensor * node);

}  // namespace stagemesh
