#include "levels.h"

#include "ggml-backend.h"
#include "ggml-impl.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <unordered_set>

namespace stagemesh {

static int number_after(const char * name, const char * prefix) {
    const size_t length = strlen(prefix);
    return strncmp(name, prefix, length) == 0 && isdigit(name[length]) ? atoi(name + length) : Levels::NONE;
}

static ggml_tensor * behind_views(ggml_tensor * tensor) {
    while (Levels::is_view(tensor)) {
        tensor = tensor->src[0];
    }
    return tensor;
}

bool Levels::is_view(const ggml_tensor * tensor) {
    return tensor->op != GGML_OP_NONE && ggml_op_is_empty(tensor->op);
}

bool Levels::is_weight(const ggml_tensor * tensor) {
    return tensor->op == GGML_OP_NONE && tensor->buffer &&
           ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

int Levels::cache_layer(const ggml_tensor * tensor) {
    if (tensor->op != GGML_OP_NONE || !tensor->buffer || is_weight(tensor)) {
        return NONE;
    }
    // A cache is named NAME_lL, unless a graph builder has renamed it to NAME-L like any node.
    const char * renamed = strrchr(tensor->name, '-');
    const char * suffix  = strrchr(tensor->name, '_');
    return renamed ? number_after(renamed, "-") : suffix ? number_after(suffix, "_l") : NONE;
}

Levels::Levels(ggml_cgraph * graph, int n_layer, std::vector<ggml_tensor *> tapped, ggml_tensor * embedded) :
    last(n_layer - 1), taps(std::move(tapped)) {
    facts.reserve(graph->n_leafs + graph->n_nodes);
    std::for_each_n(graph->leafs, graph->n_leafs, [&](ggml_tensor * leaf) { add_leaf(leaf); });
    if (ggml_tensor * rows = embedded ? behind_views(embedded) : nullptr; rows && rows->op == GGML_OP_NONE) {
        facts.at(rows).level = facts.at(rows).hands = 0;
    }
    std::for_each_n(graph->nodes, graph->n_nodes, [&](ggml_tensor * node) { add_node(node); });
    for (ggml_tensor * tap : taps) {
        facts.at(behind_views(tap)).reach = last;
    }
    std::for_each(order.rbegin(), order.rend(), [&](ggml_tensor * tensor) { put_off(tensor); });
    for (ggml_tensor * tensor : order) {
        facts.at(tensor).level = of(behind_views(tensor));
    }
}

void Levels::add_leaf(ggml_tensor * leaf) {
    Facts own;
    if (is_weight(leaf)) {
        own.weight = std::min(number_after(leaf->name, "blk."), last);
    } else if (strcmp(leaf->name, "out_ids") == 0) {
        own.hands = last;  // only the last stage has outputs to select
    } else {
        own.level = own.hands = std::min(cache_layer(leaf), last);
    }
    facts[leaf] = own;
    order.push_back(leaf);
}

void Levels::add_node(ggml_tensor * node) {
    Facts own;
    if (is_view(node)) {
        // A view goes wherever it is used, so that only whole, contiguous tensors cross.
        own       = facts.at(node->src[0]);
        own.reach = NONE;
    } else {
        for (ggml_tensor * source : node->src) {
            if (source && source != node) {  // a cast names itself as its destination
                own.level  = std::max(own.level, facts.at(source).hands);
                own.weight = std::max(own.weight, facts.at(source).weight);
            }
        }
        if (node->op == GGML_OP_GET_ROWS && is_weight(node->src[0])) {
            own.level = std::max(own.level, 0);
        }
        if (own.level != NONE) {
            own.level = own.hands = std::max(own.level, own.weight);
            own.weight            = NONE;
        }
        for (ggml_tensor * source : node->src) {
            if (source && source != node) {
                int & reach = facts.at(behind_views(source)).reach;
                reach       = std::max(reach, own.level);
            }
        }
    }
    if (const int layer = number_after(node->name, "l_out-"); layer != NONE && own.level != NONE) {
        own.hands = std::max(own.hands, std::min(layer + 1, last));
    }
    facts[node] = own;
    order.push_back(node);
}

// Called for consumers before their sources.
void Levels::put_off(ggml_tensor * node) {
    Facts & own = facts.at(node);
    if (own.level == NONE || is_view(node)) {
        return;
    }
    if (own.due > own.level && can_wait(node)) {
        own.level = own.due;
    }
    for (ggml_tensor * source : node->src) {
        if (source && source != node) {
            Facts & made = facts.at(behind_views(source));
            made.reach   = std::max(made.reach, own.level);
            made.due     = made.due == NONE ? own.level : std::min(made.due, own.level);
        }
    }
}

// True if its sources travel that far anyway, or if it picks rows, whose number no cut could know.
bool Levels::can_wait(const ggml_tensor * node) const {
    bool follows = false;
    for (ggml_tensor * source : node->src) {
        if (!source || source == node || of(source) == NONE) {
            continue;
        }
        const bool travels = facts.at(behind_views(source)).reach >= facts.at(node).due;
        const bool picked  = node->op == GGML_OP_GET_ROWS && of(node->src[1]) == NONE;
        if (!(travels || picked) || cache_layer(source->view_src ? source->view_src : source) != NONE) {
            return false;
        }
        follows = true;
    }
    return follows && !node->view_src;  // what writes in place must keep its turn
}

std::vector<ggml_tensor *> Levels::crossing(int layer) const {
    std::vector<ggml_tensor *> found;
    for (ggml_tensor * tensor : order) {
        const Facts & own = facts.at(tensor);
        if (own.level != NONE && own.level < layer && own.reach >= layer) {
            found.push_back(tensor);
        }
    }
    return found;
}

std::vector<ggml_tensor *> Levels::needed(int start, int end) const {
    std::unordered_set<const ggml_tensor *> used;
    std::vector<ggml_tensor *>              found;
    if (end > last) {
        std::copy_if(taps.begin(), taps.end(), std::inserter(used, used.end()), is_view);
    }
    for (auto it = order.rbegin(); it != order.rend(); ++it) {
        ggml_tensor * tensor = *it;
        const int     level  = of(tensor);
        const bool    own    = start <= level && level < end;
        if (!own && !used.count(tensor)) {
            continue;
        }
        found.push_back(tensor);
        if (own || level == NONE || is_view(tensor)) {
            used.insert(std::begin(tensor->src), std::end(tensor->src));
        }
    }
    std::reverse(found.begin(), found.end());
    return found;
}

}  // namespace stagemesh
