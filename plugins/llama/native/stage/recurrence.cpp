#include "recurrence.h"

#include "levels.h"

#include <algorithm>
#include <optional>

namespace stagemesh {

static ggml_tensor * base_of(ggml_tensor * tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

static bool is_read_from(ggml_tensor * tensor, const ggml_tensor * cache) {
    const ggml_tensor * base = base_of(tensor);
    return base == cache || (base->op == GGML_OP_GET_ROWS && base_of(base->src[0]) == cache);
}

// What `store` copies into a cache, if it is the last state of a known op that began from that cache.
static std::optional<Recurrence> recognise(ggml_tensor * store) {
    ggml_tensor * cache = store->view_src;
    ggml_tensor * op    = base_of(store->src[0]);
    Recurrence    found = { op->op, cache, store->view_offs % cache->nb[1], {}, {} };
    const auto    input = [&](int source, int token_axis) {
        const int64_t * ne = op->src[source]->ne;
        found.inputs.push_back({ source, token_axis, { ne[token_axis == 0], token_axis == 2 ? ne[1] : 1 } });
    };

    ggml_tensor * before = op->src[0];
    size_t        last_state_at;
    if (op->op == GGML_OP_GATED_DELTA_NET) {
        before        = op->src[5];
        last_state_at = ggml_nelements(op->src[2]) * sizeof(float);
        for (const int source : { 1, 2, 3, 4 }) {
            input(source, 2);
        }
    } else if (op->op == GGML_OP_SSM_SCAN && Levels::is_weight(base_of(op->src[3])) && !op->src[3]->view_offs) {
        found.decay   = base_of(op->src[3]);
        last_state_at = ggml_nelements(op->src[1]) * sizeof(float);
        input(1, 2);
        input(2, 1);
        input(4, 2);
    } else if (const int axis = op->op_params[0]; op->op == GGML_OP_CONCAT && axis < 2 && op->ne[3] == 1) {
        last_state_at = op->src[1]->ne[axis] * op->nb[axis];
        input(1, axis);
    } else {
        return std::nullopt;
    }
    std::copy_n(before->ne, 3, found.state);
    found.state[2] = op->op == GGML_OP_CONCAT ? 1 : found.state[2];
    const bool fits = is_read_from(before, cache) && store->src[0]->view_offs == last_state_at &&
                      cache->type == GGML_TYPE_F32 && ggml_nelements(store) % found.state_floats() == 0;
    return fits ? std::optional(found) : std::nullopt;
}

Recurrences::Recurrences(ggml_cgraph * graph) {
    // A recurrent cache is known by the node that clears it for a new sequence, which comes first.
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor * node = ggml_graph_node(graph, i);
        if (!node->view_src || Levels::is_view(node)) {
            continue;
        }
        if (node->op == GGML_OP_FILL && Levels::cache_layer(node->view_src) != Levels::NONE) {
            caches.insert(node->view_src);
        } else if (caches.count(node->view_src) && !is_read_from(node->src[0], node->view_src)) {
            if (const auto recurrence = node->op == GGML_OP_CPY ? recognise(node) : std::nullopt) {
                found.push_back(*recurrence);
                ops.push_back(base_of(node->src[0]));
                stores.push_back(node);
            } else {
                all = false;
            }
        }
    }
}

int64_t Recurrence::token_floats() const {
    int64_t total = 0;
    for (const Input & input : inputs) {
        total += input.shape[0] * input.shape[1];
    }
    return total;
}

ggml_tensor * Recurrence::rows(ggml_context * context, ggml_tensor * op, const Input & input) {
    ggml_tensor * source = op->src[input.source];
    source               = input.token_axis == 0 ? ggml_transpose(context, source) : source;
    const int     axis   = std::max(input.token_axis, 1);
    const int64_t floats = input.shape[0] * input.shape[1], count = ggml_nelements(source) / floats;
    const bool    packed = source->nb[0] == sizeof(float) && (input.shape[1] == 1 || source->nb[1] == source->ne[0] * sizeof(float));
    const size_t  stride = source->nb[source->ne[axis] == 1 ? axis + 1 : axis];
    if (packed && (source->ne[axis + 1] == 1 || source->nb[axis + 1] == stride * source->ne[axis])) {
        return ggml_view_2d(context, source, floats, count, count == 1 ? floats * sizeof(float) : stride, 0);
    }
    return ggml_cont_2d(context, source, floats, count);
}

ggml_tensor * Recurrence::advance(ggml_context * c, ggml_tensor * before, const std::vector<ggml_tensor *> & logs,
                                  ggml_tensor * ids, ggml_tensor * zero) const {
    before         = ggml_reshape_3d(c, before, state[0], state[1], state[2]);
    const int axis = inputs[0].token_axis;
    if (kind == GGML_OP_CONCAT) {
        const int64_t kept = std::min(ids->ne[0], state[axis]);  // older ones have left it
        ids                = ggml_view_1d(c, ids, kept, (ids->ne[0] - kept) * ids->nb[0]);
    }
    const int64_t tokens = ids->ne[0];
    const auto    input  = [&](int i) {
        ggml_tensor * rows = ggml_get_rows(c, logs[i], ids);
        return inputs[i].token_axis == 2 ? ggml_reshape_3d(c, rows, inputs[i].shape[0], inputs[i].shape[1], tokens) :
               inputs[i].token_axis == 1 ? rows :
                                           ggml_transpose(c, rows);
    };
    if (kind == GGML_OP_CONCAT) {
        ggml_tensor * joined = ggml_concat(c, before, input(0), axis);
        return ggml_view_2d(c, joined, state[0], state[1], joined->nb[1], tokens * joined->nb[axis]);
    }
    // Keys stand in for queries, and B for C: they only shape the outputs, which are not wanted.
    ggml_tensor *first = input(0), *second = input(1), *third = input(2);
    if (kind == GGML_OP_GATED_DELTA_NET) {
        ggml_tensor * result = ggml_gated_delta_net(c, first, first, second, third, input(3), before, 1);
        return ggml_view_1d(c, result, state_floats(), ggml_nbytes(second));
    }
    ggml_tensor * by_head = ggml_reshape_2d(c, decay, ggml_nelements(decay) / state[2], state[2]);
    ggml_tensor * result  = ggml_ssm_scan(c, before, first, second, by_head, third, third, zero, 1);
    return ggml_view_1d(c, result, state_floats(), ggml_nbytes(first));
}

}  // namespace stagemesh
