// Works out which layer each node of a built graph belongs to, whatever the architecture.
//
// A node's level is the highest among its sources. Levels start at the embedding lookup (0), at a
// layer's cache, and at `l_out-L`, which hands L+1 to its consumers. A weight `blk.L.*` raises a
// node that already has a level. A node made only of inputs and weights has none, and every stage
// that needs it computes it again. Last, a node is put off until its first consumer's layer if that
// spares a cut from carrying it.
#pragma once

#include "ggml.h"

#include <unordered_map>
#include <vector>

namespace stagemesh {

class Levels {
  public:
    static constexpr int NONE = -1;

    // The last layer also needs `taps`, for an attached drafter, though nothing in the graph reads them there.
    // `embedded` is the first layer's input. If it is an image's rows, and so no lookup, levels start there.
    Levels(ggml_cgraph * graph, int n_layer, std::vector<ggml_tensor *> taps = {}, ggml_tensor * embedded = nullptr);

    int of(const ggml_tensor * tensor) const { return facts.at(tensor).level; }

    // What is computed before this layer and used from it on, in graph order. Never a view.
    std::vector<ggml_tensor *> crossing(int layer) const;

    // The tensors that layers [start, end) compute or read, with sources before their consumers.
    std::vector<ggml_tensor *> needed(int start, int end) const;

    static bool is_view(const ggml_tensor * tensor);
    static bool is_weight(const ggml_tensor * tensor);

    // The layer whose cache this is, or NONE.
    static int cache_layer(const ggml_tensor * tensor);

  private:
    struct Facts {
        int level  = NONE;
        int hands  = NONE;  // the least level of a consumer
        int weight = NONE;  // the highest layer among the weights that a level-less tensor is made of
        int reach  = NONE;  // the highest level of a consumer
        int due    = NONE;  // the lowest level of a consumer
    };

    void add_leaf(ggml_tensor * leaf);
    void add_node(ggml_tensor * node);
    void put_off(ggml_tensor * node);
    bool can_wait(const ggml_tensor * node) const;

    int                                            last;
    std::vector<ggml_tensor *>                     taps, order;
    std::unordered_map<const ggml_tensor *, Facts> facts;
};

}  // namespace stagemesh
