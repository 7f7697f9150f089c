// Finds how a built graph updates recurrent state, whatever the architecture, and builds an update again.
#pragma once

#include "ggml.h"

#include <array>
#include <set>
#include <vector>

namespace stagemesh {

// One op that takes a state and some numbers for each token, and gives the next state. It is a gated
// delta net, Mamba's scan, or the concatenation by which a convolution remembers its last inputs.
struct Recurrence {
    using Shape = std::array<int64_t, 2>;

    // A source of the op that the next state depends on. Sequences are the axis after its tokens,
    // or the third of a concatenation's.
    struct Input {
        int   source, token_axis;
        Shape shape;  // of one token's part
    };

    ggml_op            kind;
    ggml_tensor *      cache;  // has a row for each slot
    size_t             offset;  // of the state in that row
    int64_t            state[3];
    std::vector<Input> inputs;
    ggml_tensor *      decay = nullptr;  // the weight that a scan reads

    int64_t state_floats() const { return state[0] * state[1] * state[2]; }

    int64_t token_floats() const;

    // An input of `op`, as a row for each token, one sequence after another.
    static ggml_tensor * rows(ggml_context * context, ggml_tensor * op, const Input & input);

    // The state after the tokens whose inputs are rows `ids` of `logs`. `zero` holds one integer 0.
    ggml_tensor * advance(ggml_context * context, ggml_tensor * before, const std::vector<ggml_tensor *> & logs,
                          ggml_tensor * ids, ggml_tensor * zero) const;
};

struct Recurrences {
    std::set<const ggml_tensor *> caches;
    std::vector<Recurrence>       found;
    std::vector<ggml_tensor *>    ops, stores;  // for each: its node, and the copy into the cache
    bool                          all = true;  // false if some state is updated in another way

    explicit Recurrences(ggml_cgraph * graph);
};

}  // namespace stagemesh
