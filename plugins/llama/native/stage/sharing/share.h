// What one node of a shared stage holds, and the graph that it computes.
#pragma once

#include "../weights.h"
#include "division.h"
#include "gather.h"

class llm_graph_result;
struct llm_graph_params;

namespace stagemesh {

class Share {
  public:
    // The most that its graphs have for each node of the whole model's.
    static constexpr int GROWTH = 3;

    Share(const json & crew, Wires & wires, const Weights & weights);

    Wires &         wires;
    const Weights & weights;
    const bool      alike;
    Scheme          scheme;
    int             candidates = 0;  // of this pass: see `Order`

    // Where each node's run of so many units starts, and the end of the last.
    std::vector<int64_t> edges(const Origin & origin) const;

    Run own(const Origin & origin) const;

    // If so, llama.cpp's own caches of that layer take no memory. Their `extra` is this node's share.
    bool divides_caches_of(int layer) const { return layers.count(layer); }

    // Call it when their context has gone.
    void forget_caches() { caches.clear(); }

    void add_bytes(std::map<std::string, size_t> & by_memory) const;

    void edit_graph(llm_graph_result & result, const llm_graph_params & params);

  private:
    void allocate(ggml_tensor * tensor, ggml_context_ptr owner, ggml_backend_dev_t device);
    void keep_fused_ops(llm_graph_result & result, const llm_graph_params & params);
    void make_cache(ggml_tensor * whole, ggml_backend_dev_t device);
    void make_constant(ggml_tensor * constant, ggml_backend_dev_t device);

    const json                                                        runs;  // `edges`, by the number of units
    const std::set<int>                                               layers;
    std::vector<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>> caches;
    bool                                                              flashed = false;  // the last graph had flash attention
};

// Replaces each divided node by this node's share of it, and adds the ops that gather.
void rewrite(llm_graph_result & result, const Division & division, Share & share);

}  // namespace stagemesh
