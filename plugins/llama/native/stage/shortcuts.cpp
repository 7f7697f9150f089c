#include "shortcuts.h"

#include "kernels/kernels.h"
#include "levels.h"
#include "recurrence.h"

#include <unordered_map>
#include <unordered_set>

namespace stagemesh {

void update_states_in_place(ggml_cgraph * graph) {
    const Recurrences recurrences(graph);
    if (recurrences.found.empty()) {
        return;
    }
    std::unordered_map<const ggml_tensor *, int> readers;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor * node = ggml_graph_node(graph, i);
        for (const ggml_tensor * source : node->src) {
            if (source && !Levels::is_view(node) && !ggml_is_empty(node)) {
                readers[source->view_src ? source->view_src : source]++;
            }
        }
    }
    for (size_t i = 0; i < recurrences.found.size(); i++) {
        const Recurrence & own = recurrences.found[i];
        ggml_tensor *op = recurrences.ops[i], *store = recurrences.stores[i];
        if (own.kind == GGML_OP_CONCAT || own.state_floats() != own.cache->ne[0] || !kernels::computes(op)) {
            continue;
        }
        const bool    gathers = own.kind == GGML_OP_GATED_DELTA_NET;
        ggml_tensor * gather  = op->src[5]->view_src;
        if (gathers && (!gather || gather->op != GGML_OP_GET_ROWS || readers[gather] != 1)) {
            continue;
        }
        // Further rows are those of slots outside the frame, whose states move to make room.
        ggml_tensor * rows = gathers ? gather->src[1] : op->src[6];
        if ((rows->view_src ? rows->view_src : rows)->ne[0] != op->src[1]->ne[3]) {
            continue;
        }
        if (gathers) {
            gather->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        }
        op->src[6]       = rows;
        op->src[7]       = own.cache;
        op->op_params[1] = store->view_offs / own.cache->nb[1];
        store->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    }
}

void skip_unread_nodes(ggml_cgraph * graph) {
    std::unordered_set<const ggml_tensor *> read;
    for (int i = ggml_graph_n_nodes(graph) - 1; i >= 0; i--) {
        ggml_tensor * node     = ggml_graph_node(graph, i);
        const bool    in_place = node->view_src && !Levels::is_view(node);
        if (!in_place && !(node->flags & GGML_TENSOR_FLAG_OUTPUT) && !read.count(node)) {
            node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        } else if (!ggml_is_empty(node)) {
            read.insert(std::begin(node->src), std::end(node->src));
        }
    }
}

}  // namespace stagemesh
