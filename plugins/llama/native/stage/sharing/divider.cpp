#include "divider.h"

#include "gather.h"
#include "ggml-impl.h"

#include <algorithm>

namespace stagemesh {

// A smaller matrix is read sooner than a message crosses.
static constexpr int64_t FEWEST_ROWS = 64;

size_t work_of(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT_ID                                  ? node->src[0]->nb[2] * node->src[2]->ne[0] :
           node->op == GGML_OP_MUL_MAT && Levels::is_weight(node->src[0]) ? ggml_nbytes(node->src[0]) :
                                                                            0;
}

bool Divider::keep_whole(const ggml_tensor * tensor) {
    whole.insert(tensor->name);
    return scheme.weights.erase(tensor->name) + scheme.caches.erase(tensor->name) + scheme.tables.erase(tensor->name);
}

// The products that choose experts. Every node computes them, which spares a wait.
static void find_routers(const ggml_tensor * tensor, std::set<const ggml_tensor *> & seen) {
    if (tensor && seen.insert(tensor).second && !is_product(tensor)) {
        for (const ggml_tensor * source : tensor->src) {
            find_routers(source, seen);
        }
    }
}

void Divider::choose_weights(ggml_cgraph * graph, int64_t vocabulary) {
    std::set<const ggml_tensor *> routing;
    std::for_each_n(graph->nodes, graph->n_nodes, [&](const ggml_tensor * node) {
        find_routers(node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr, routing);
    });
    std::for_each_n(graph->nodes, graph->n_nodes, [&](const ggml_tensor * node) {
        for (int i = 0; i < GGML_MAX_SRC; i++) {
            const ggml_tensor * weight = node->src[i];
            if (!weight || !Levels::is_weight(weight) || !stored.count(weight->name) || whole.count(weight->name)) {
                continue;
            }
            const bool plain = node->op == GGML_OP_MUL_MAT && weight->ne[2] == 1 && node->op_params[1] == GGML_HINT_NONE;
            if (i == 0 && node->op == GGML_OP_GET_ROWS && weight->ne[1] == vocabulary && node->type == GGML_TYPE_F32) {
                scheme.tables.insert(weight->name);
            } else if (i == 0 && (plain || node->op == GGML_OP_MUL_MAT_ID) && weight->ne[1] >= FEWEST_ROWS && !routing.count(node)) {
                scheme.weights.try_emplace(weight->name, Origin::of(weight->ne[1]));
                matrices[weight->name] = weight->ne[2];
            } else {
                keep_whole(weight);
            }
        }
    });
}

// One step at a time, since a cache that is divided may let the ops behind it divide another.
bool Divider::choose_caches(ggml_cgraph * graph, const Division & division) {
    bool changed = false;
    for (const ggml_tensor * cache : division.wished) {
        if (divides_caches && !whole.count(cache->name)) {
            changed |= scheme.caches.try_emplace(cache->name, Origin::of(cache->ne[0])).second;
        }
    }
    if (changed) {
        return true;
    }
    // llama.cpp puts all of a layer's caches in one place.
    std::set<int> kept;
    std::for_each_n(graph->leafs, graph->n_leafs, [&](const ggml_tensor * leaf) {
        if (!scheme.caches.count(leaf->name) || division.refused.count(leaf)) {
            kept.insert(Levels::cache_layer(leaf));
        }
    });
    std::for_each_n(graph->leafs, graph->n_leafs, [&](const ggml_tensor * leaf) {
        if (const int layer = Levels::cache_layer(leaf); layer != Levels::NONE && kept.count(layer)) {
            changed |= keep_whole(leaf);
        }
    });
    return changed;
}

bool Divider::learn(ggml_cgraph * graph, int64_t vocabulary) {
    const auto count  = [&] { return scheme.weights.size() + scheme.tables.size() + whole.size(); };
    const auto before = std::pair(count(), whole.size());
    choose_weights(graph, vocabulary);
    for (bool changed = before != std::pair(count(), whole.size());; changed = true) {
        Fitter         fitter(true);
        const Division division(graph, scheme, fitter, true);
        if (!fitter.changed && !choose_caches(graph, division)) {
            return changed;
        }
    }
}

static const char * name_of_whole(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_FLASH_ATTN_EXT: return "attention";
        case GGML_OP_SSM_SCAN:
        case GGML_OP_GATED_DELTA_NET:
        case GGML_OP_GATED_LINEAR_ATTN:
        case GGML_OP_RWKV_WKV6:
        case GGML_OP_RWKV_WKV7: return "recurrent state";
        case GGML_OP_SOFT_MAX: return node->src[1] ? "attention" : nullptr;
        default: return nullptr;
    }
}

namespace {

struct Layer {
    std::map<std::string, size_t> work_bytes;
    int64_t                       cache_units = 0, exchanges = 0;
    size_t                        row_bytes = 0, float_row_bytes = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Layer, work_bytes, cache_units, exchanges, row_bytes, float_row_bytes)
};

}  // namespace

json Divider::describe(ggml_cgraph * graph, const ggml_tensor * logits, const Levels & levels, int n_layer) {
    Fitter                fitter(false);
    const Division        division(graph, scheme, fitter, true);
    const auto            rounded = division.rounded();
    std::vector<Layer>    layers(n_layer);
    std::set<std::string> undivided;
    size_t                output_bytes = 0;

    std::unordered_map<const ggml_tensor *, int> waits;  // one after another, before a tensor is there
    int                                          most = 0;
    for (ggml_tensor * node : division.nodes) {
        Layer & layer = layers.at(std::max(levels.of(node), 0));
        int     own   = division.gathered.count(node);
        for (const ggml_tensor * source : node->src) {
            own = std::max<int>(own, waits[source] + division.gathered.count(node));
            if (source && source->view_src && waits.count(source->view_src)) {  // a cache is as late as its last write
                own = std::max<int>(own, waits[source->view_src] + division.gathered.count(node));
            }
        }
        waits[node] = waits[writes_in_place(node) ? node->view_src : node] = own;
        layer.exchanges += std::max(own - most, 0);
        most = std::max(most, own);

        const auto divided = division.divided.find(node);
        if (divided == division.divided.end()) {
            if (const char * name = name_of_whole(node)) {
                undivided.insert(name);
            }
        } else if (work_of(node) > 0 && !divided->second.sources[1]) {
            layer.work_bytes[std::to_string(divided->second.sight.pattern.origin->units)] += work_of(node);
        }
        if (division.gathered.count(node)) {
            (node == logits ? output_bytes : layer.row_bytes) += Gather::wire_bytes(ggml_nelements(node), rounded.count(node));
            layer.float_row_bytes += node == logits ? 0 : Gather::wire_bytes(ggml_nelements(node), false);
        }
    }
    std::for_each_n(graph->leafs, graph->n_leafs, [&](const ggml_tensor * leaf) {
        if (const auto cache = scheme.caches.find(leaf->name); cache != scheme.caches.end()) {
            int64_t & units = layers.at(Levels::cache_layer(leaf)).cache_units;
            units           = std::min(units ? units : INT64_MAX, cache->second.units);
        }
    });
    return { { "scheme", scheme }, { "matrices", matrices }, { "layers", layers }, { "output_bytes", output_bytes }, { "undivided", undivided } };
}

}  // namespace stagemesh
