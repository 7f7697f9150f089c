#include "division.h"

#include "../kernels/kernels.h"
#include "../levels.h"
#include "ggml-impl.h"
#include "rounding.h"

#include <algorithm>

namespace stagemesh {

Origin Division::LEADER = { { 0, 1 }, 1 };

// The cache that a tensor is, or is a copy of some rows of.
static ggml_tensor * cache_behind(ggml_tensor * tensor) {
    ggml_tensor * base = base_of(tensor);
    if (base->op == GGML_OP_GET_ROWS) {
        base = base_of(base->src[0]);
    }
    return Levels::cache_layer(base) == Levels::NONE ? nullptr : base;
}

Division::Division(ggml_cgraph * graph, Scheme & scheme, Fitter & fitter, bool alike) : scheme(scheme), fitter(fitter) {
    find_nodes(graph);
    std::for_each_n(graph->leafs, graph->n_leafs, [&](const ggml_tensor * leaf) {
        if (const auto cache = scheme.caches.find(leaf->name); cache != scheme.caches.end()) {
            divided[leaf] = { { 0, Pattern::of(cache->second) } };
        }
    });
    for (ggml_tensor * node : nodes) {
        if (!alike && node->op == GGML_OP_MUL_MAT_ID) {
            choices.insert(base_of(node->src[2]));
        }
    }
    for (ggml_tensor * node : nodes) {
        if (!Levels::is_view(node)) {
            add(node);
        }
        if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
            gather(node);
        }
    }
}

void Division::find_nodes(ggml_cgraph * graph) {
    std::unordered_set<const ggml_tensor *> read;
    for (int i = graph->n_nodes - 1; i >= 0; i--) {
        ggml_tensor * node   = graph->nodes[i];
        const bool    shown  = node->flags & GGML_TENSOR_FLAG_OUTPUT || writes_in_place(node);
        const bool    chosen = node->flags & GGML_TENSOR_FLAG_COMPUTE;
        if (!ggml_is_empty(node) && (read.count(node) || (shown && chosen))) {
            nodes.push_back(node);
            read.insert(std::begin(node->src), std::end(node->src));
        }
    }
    std::reverse(nodes.begin(), nodes.end());
}

std::pair<Pattern, int64_t> Division::memory_of(ggml_tensor * tensor) const {
    const Divided & own    = divided.at(base_of(tensor));
    const int64_t   offset = elements_in(tensor, tensor->view_offs);
    return own.tail && offset >= own.tail_at ? std::pair(own.tail, offset - own.tail_at) : std::pair(own.sight.pattern, offset);
}

std::optional<Sight> Division::sight_of(ggml_tensor * tensor) const {
    const auto [memory, offset] = memory_of(tensor);
    return fitter.view(memory, tensor, offset);
}

void Division::add(ggml_tensor * node) {
    const bool lookup = node->op == GGML_OP_GET_ROWS && scheme.tables.count(node->src[0]->name);
    const auto matrix = is_product(node) ? scheme.weights.find(node->src[0]->name) : scheme.weights.end();

    std::optional<Divided> own;
    if (lookup || choices.count(node)) {
        own = { { 0, { &LEADER, 0, 1, ggml_nelements(node) } } };
        gathered.insert(node);
    } else if (matrix != scheme.weights.end()) {
        own = { { 0, Pattern::of(matrix->second) } };
    } else {
        own = follow(node);
    }
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i] && node->src[i] != node && !(own && own->sources[i])) {
            gather(node->src[i]);
        }
    }
    if (own) {
        divided[node] = *own;
    }
}

std::optional<Division::Divided> Division::follow(ggml_tensor * node) {
    const auto lead = std::find_if(node->src, std::end(node->src), [&](ggml_tensor * source) {
        return source && source != node && !ggml_is_empty(source) && is_scattered(source);
    });
    if (lead == std::end(node->src) || (node->view_src && Levels::cache_layer(node->view_src) == Levels::NONE)) {
        return std::nullopt;
    }
    const auto seen = sight_of(*lead);
    auto       own  = seen ? apply_rule(node, lead - node->src, *seen, fitter) : std::nullopt;
    bool       met  = own.has_value();
    for (int i = 0; own && i < GGML_MAX_SRC; i++) {
        met &= !own->sources[i] || supply(node->src[i], own->sources[i]);
    }
    return met ? own : std::nullopt;
}

bool Division::supply(ggml_tensor * source, const Pattern & pattern) {
    if (is_scattered(source)) {
        const auto seen = sight_of(source);
        return seen && fitter.unify(seen->pattern, pattern);
    }
    if (const ggml_tensor * cache = cache_behind(source)) {
        wished.insert(cache);
        return false;
    }
    return !ggml_is_quantized(source->type) && fitter.shape(pattern, source);
}

void Division::gather(ggml_tensor * tensor) {
    ggml_tensor * base = base_of(tensor);
    if (ggml_is_empty(tensor) || !divided.count(base)) {
        return;
    }
    if (const ggml_tensor * cache = cache_behind(divided[base].tail ? base->src[5] : base); cache && divided.count(cache)) {
        refused.insert(cache);
    }
    gathered.insert(base);
}

std::unordered_set<const ggml_tensor *> Division::rounded() const {
    std::unordered_set<const ggml_tensor *> found;
    std::copy_if(gathered.begin(), gathered.end(), std::inserter(found, found.end()),
                 [&](const ggml_tensor * tensor) { return divided.at(tensor).sight.pattern.has_grain(Rounded::SIZE); });
    for (ggml_tensor * node : nodes) {
        if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
            found.erase(base_of(node));
        }
        for (int i = 0; i < GGML_MAX_SRC && !Levels::is_view(node); i++) {
            ggml_tensor * source = node->src[i];
            if (source && !(i == 1 && kernels::rounds(node) && ggml_is_contiguous(source) && source->view_offs == 0)) {
                found.erase(base_of(source));
            }
        }
    }
    return found;
}

bool Division::is_only_shown(const ggml_tensor * tensor) const {
    return std::none_of(nodes.begin(), nodes.end(), [&](const ggml_tensor * node) {
        return std::find(node->src, std::end(node->src), tensor) != std::end(node->src);
    });
}

}  // namespace stagemesh
