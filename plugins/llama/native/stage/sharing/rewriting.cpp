// Puts one node's graph in order. A share is sent as soon as it is computed, and the others' are received
// only when an op needs them, so gathers that do not depend on each other wait for the link together.
#include "../cut.h"
#include "../levels.h"
#include "ggml-impl.h"
#include "llama-graph.h"
#include "shrinking.h"

#include <list>

namespace stagemesh {
namespace {

// Each strand costs a message and a few ops, which is worth it from about this many bytes.
constexpr size_t STRAND_BYTES = 24 << 10;

// Up to this many tokens, a product waits for memory.
constexpr int NARROW = 4;

// Owns what a graph gains.
struct Additions : llm_graph_input_i {
    explicit Additions(size_t tensors) : context(ggml_init({ tensors * ggml_tensor_overhead(), nullptr, true })) {}

    void set_input(const llama_ubatch *) override {}

    bool can_reuse(const llm_graph_params &) override { return true; }

    const ggml_context_ptr context;
    std::list<Gather>      gathers;
};

class Rewriter {
  public:
    Rewriter(llm_graph_result & result, const Division & division, Share & share, Additions & additions) :
        result(result), graph(result.get_gf()), division(division), share(share), additions(additions),
        context(additions.context.get()), shrinker(context, division, share), rounded(division.rounded()) {
        for (ggml_tensor * node : division.nodes) {
            if (writes_in_place(node)) {
                written.insert(node->view_src);
            }
        }
    }

    void run() {
        const std::vector<ggml_tensor *> inputs = inputs_of(graph);
        const std::vector<ggml_tensor *> nodes(graph->nodes, graph->nodes + graph->n_nodes);
        ggml_graph_clear(graph);
        for (ggml_tensor * node : nodes) {
            if (ggml_is_empty(node)) {
                drop_empty(node);
            }
        }
        for (ggml_tensor * node : division.nodes) {
            add(node);
        }
        for (ggml_tensor * node : division.nodes) {
            if (node->flags & GGML_TENSOR_FLAG_OUTPUT && node != leaders_own) {
                emit(node);
            }
        }
        if (last_received) {
            emit(last_received);
        }
        keep_inputs(context, graph, inputs);
        mend_results();
        if (share.alike) {
            look_ahead();
        }
    }

  private:
    bool has(const ggml_tensor * tensor) const {
        return ggml_hash_contains(&graph->visited_hash_set, const_cast<ggml_tensor *>(tensor));
    }

    // A recurrent cache is known by the node that would clear it: see recurrence.cpp.
    void drop_empty(ggml_tensor * node) {
        if (node->op == GGML_OP_FILL && node->view_src) {
            auto * cache = division.divided.count(node->view_src) ? static_cast<ggml_tensor *>(node->view_src->extra) : node->view_src;
            if (cache && Levels::cache_layer(cache) != Levels::NONE) {
                ggml_build_forward_expand(graph, ggml_fill_inplace(context, ggml_view_1d(context, cache, 0, 0), 0));
            }
        }
        node->op       = GGML_OP_NONE;
        node->view_src = nullptr;
        node->buffer   = nullptr;
        node->data     = nullptr;
        std::fill(std::begin(node->src), std::end(node->src), nullptr);
    }

    // Whether it reads or writes memory that is written in place, and so must keep its turn.
    bool is_pinned(const ggml_tensor * node) const {
        return std::any_of(node->src, std::end(node->src), [&](ggml_tensor * source) { return source && written.count(base_of(source)); });
    }

    void add(ggml_tensor * node) {
        if (Levels::is_view(node)) {
            return;
        }
        const auto own = division.divided.find(node);
        if (own == division.divided.end()) {
            is_pinned(node) ? emit(node) : waiting.push_back(node);
        } else if (division.gathered.count(node)) {
            gather(node, own->second.sight.pattern);
        } else if (const Run run = share.own(*own->second.sight.pattern.origin); is_pinned(node) && run.size() > 0) {
            emit(shrinker.of(node, run));
        }
    }

    // Whether it can be computed a few units at a time: it reads no cache, and whole panels of its matrices.
    bool has_strands(ggml_tensor * node) const {
        const auto own = division.divided.find(node);
        if (node->op == GGML_OP_NONE || is_pinned(node)) {
            return false;
        }
        if (const Pattern & pattern = own->second.sight.pattern; is_product(node) && !own->second.sources[1]) {
            return pattern.lengths().size() == 1 && pattern.has_grain(32);
        }
        return std::all_of(node->src, std::end(node->src), [&](ggml_tensor * source) {
            return !source || source == node || !division.is_scattered(source) || has_strands(base_of(source));
        });
    }

    void gather(ggml_tensor * node, const Pattern & pattern) {
        if (ggml_type_size(node->type) != sizeof(float)) {
            throw std::runtime_error(std::string("the nodes of a stage cannot exchange ") + node->name);
        }
        const bool   logits = node == result.t_logits && division.is_only_shown(node);
        Gather::Form form   = { 1, share.alike && rounded.count(node), logits ? &share.candidates : nullptr };
        if (share.alike && pattern.origin != &Division::LEADER && has_strands(node)) {
            const size_t bytes = Gather::wire_bytes(ggml_nelements(node), form.rounded) / share.wires.count;
            form.strands       = std::clamp<size_t>(bytes / STRAND_BYTES, 1, Gather::MOST_STRANDS);
        }
        Gather &   own   = additions.gathers.emplace_back(share.wires, pattern, share.edges(*pattern.origin), node, form);
        const bool leads = share.wires.rank == 0;

        std::vector<ggml_tensor *> strands;
        for (const Run run : own.strands(share.wires.rank)) {
            ggml_tensor * strand = strands.emplace_back(shrinker.of(node, run));
            emit(logits && leads ? strand : own.send(context, strand));
        }
        if (logits && !leads) {
            leaders_own = node;
        } else {
            own.receive(context, strands, std::exchange(last_received, node));
            receivers[node] = &own;
        }
    }

    // Whole nodes keep their order, which backends' fusions count on, and wait only for what has not been received.
    void emit(ggml_tensor * root) {
        std::unordered_set<const ggml_tensor *> needed;
        for (std::vector<const ggml_tensor *> left = { root }; !left.empty();) {
            const ggml_tensor * tensor = left.back();
            left.pop_back();
            if (tensor && !has(tensor) && needed.insert(tensor).second) {
                left.insert(left.end(), tensor->src, std::end(tensor->src));
            }
        }
        waiting.remove_if([&](ggml_tensor * node) {
            const bool due = needed.count(node) || std::all_of(node->src, std::end(node->src), [&](ggml_tensor * source) {
                return !source || source == node || base_of(source)->op == GGML_OP_NONE || has(base_of(source));
            });
            if (due) {
                ggml_build_forward_expand(graph, node);
            }
            return due;
        });
        ggml_build_forward_expand(graph, root);
    }

    void look_ahead() {
        std::unordered_set<const ggml_tensor *> computed;  // before the last wait
        Gather *                                waits = nullptr;
        for (int i = 0, known = 0; i < graph->n_nodes; i++) {
            const ggml_tensor * node = graph->nodes[i];
            if (const auto receives = receivers.find(node); receives != receivers.end()) {
                computed.insert(graph->nodes + std::exchange(known, i), graph->nodes + i);
                waits = receives->second;
            } else if (waits && is_product(node)) {
                const ggml_tensor * ids = node->src[2];
                if (ids ? ids->ne[1] == 1 && computed.count(base_of(node->src[2])) : ggml_nrows(node) <= NARROW) {
                    waits->next.push_back(node);
                }
            }
        }
    }

    void mend_results() {
        for (ggml_tensor ** shown : { &result.t_logits, &result.t_embd, &result.t_embd_pooled, &result.t_h_nextn }) {
            *shown = *shown && has(*shown) ? *shown : nullptr;
        }
        auto & fused = result.fused_nodes;
        for (llm_graph_fused_node & node : fused) {
            node.tensor = division.divided.count(node.tensor) ? shrinker.made_of(node.tensor) : node.tensor;
        }
        fused.erase(std::remove_if(fused.begin(), fused.end(), [&](const auto & node) { return !node.tensor || !has(node.tensor); }),
                    fused.end());
    }

    llm_graph_result & result;
    ggml_cgraph *      graph;
    const Division &   division;
    Share &            share;
    Additions &        additions;
    ggml_context *     context;
    Shrinker           shrinker;

    const std::unordered_set<const ggml_tensor *> rounded;
    std::unordered_set<const ggml_tensor *> written;
    std::map<const ggml_tensor *, Gather *> receivers;
    std::list<ggml_tensor *>                waiting;
    ggml_tensor *                           last_received = nullptr;
    const ggml_tensor *                     leaders_own   = nullptr;  // which a follower never has whole
};

}  // namespace

void rewrite(llm_graph_result & result, const Division & division, Share & share) {
    auto additions = std::make_unique<Additions>(ggml_graph_size(result.get_gf()));
    Rewriter(result, division, share, *additions).run();
    result.add_input(std::move(additions));
}

}  // namespace stagemesh
