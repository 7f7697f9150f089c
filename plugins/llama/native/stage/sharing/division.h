// Works out which nodes of a built graph a crew divides, whatever the architecture.
//
// Matrices are divided by rows, so no sum crosses machines, and every bit is that of one machine. A
// product's result stays divided through each op that works on one element or one head at a time. It
// is gathered where an op needs all of it, and an op that has no rule here is computed by every node.
#pragma once

#include "pattern.h"

#include <array>
#include <set>
#include <unordered_map>
#include <unordered_set>

namespace stagemesh {

// What the survey decides once, for every graph.
struct Scheme {
    std::map<std::string, Origin> weights, caches;
    std::set<std::string>         tables;  // in which only the leader looks up tokens
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Scheme, weights, caches, tables)
};

inline ggml_tensor * base_of(ggml_tensor * tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

inline bool is_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

inline bool writes_in_place(const ggml_tensor * node) {
    return node->view_src && node->op != GGML_OP_VIEW && node->op != GGML_OP_RESHAPE && node->op != GGML_OP_PERMUTE &&
           node->op != GGML_OP_TRANSPOSE;
}

class Division {
  public:
    struct Divided {
        Sight                             sight;
        std::array<Pattern, GGML_MAX_SRC> sources = {};  // the share that it reads of each, or none for all of it
        Pattern                           tail    = {};  // a delta net's result has its new state after its output
        int64_t                           tail_at = 0;
    };

    // Unless the nodes are `alike`, they might rank experts differently, so the leader chooses for all.
    Division(ggml_cgraph * graph, Scheme & scheme, Fitter & fitter, bool alike);

    // The pattern of what the leader alone computes.
    static Origin LEADER;

    std::vector<ggml_tensor *>                       nodes;  // those that reach a cache or an output, in order
    std::unordered_map<const ggml_tensor *, Divided> divided;  // caches, and nodes other than views
    std::unordered_set<const ggml_tensor *>          gathered;
    std::set<const ggml_tensor *> wished, refused;  // whole caches that an op would divide, and divided ones that it cannot

    // Whether it stays divided, so that only shares of it ever exist.
    bool is_scattered(ggml_tensor * tensor) const { return divided.count(base_of(tensor)) && !gathered.count(base_of(tensor)); }

    // The pattern of the memory that a view of a divided tensor lies in, and its offset there.
    std::pair<Pattern, int64_t> memory_of(ggml_tensor * tensor) const;

    std::optional<Sight> sight_of(ggml_tensor * tensor) const;

    // The gathered tensors that only products read, all of which round them first.
    std::unordered_set<const ggml_tensor *> rounded() const;

    // Whether no op reads it.
    bool is_only_shown(const ggml_tensor * tensor) const;

  private:
    void                   find_nodes(ggml_cgraph * graph);
    void                   add(ggml_tensor * node);
    std::optional<Divided> follow(ggml_tensor * node);
    bool                   supply(ggml_tensor * source, const Pattern & pattern);
    void                   gather(ggml_tensor * tensor);

    Scheme &                                scheme;
    Fitter &                                fitter;
    std::unordered_set<const ggml_tensor *> choices;
};

// The share of each source, and of the result, if `node` can work on a share of its source number `lead`.
std::optional<Division::Divided> apply_rule(const ggml_tensor * node, int lead, const Sight & seen, Fitter & fitter);

}  // namespace stagemesh
