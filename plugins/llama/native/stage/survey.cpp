// A dry run: the graph is built for a few widths, with nothing allocated, and read.
#include "adapters.h"
#include "caches.h"
#include "attached.h"
#include "cut.h"
#include "journal.h"
#include "kernels/kernels.h"
#include "levels.h"
#include "llama-context.h"
#include "llama-kv-rewind.h"
#include "llama-memory.h"
#include "llama-model.h"
#include "llama-stage.h"
#include "options.h"
#include "pooling.h"
#include "sharing/divider.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

extern "C" {
#include "include/model.h"
}

using namespace stagemesh;

namespace {

using Shape = std::array<int64_t, GGML_MAX_DIMS>;

// Two primes tell a token axis from any other, and one token often takes a path of its own.
constexpr int64_t WIDTHS[] = { 11, 13, 1 };

// The most inputs in all of an encoder's slots together.
constexpr int INPUTS = 128;

// The shapes that cross a cut, or nothing if something crosses that cannot travel.
using Shapes = std::optional<std::vector<Shape>>;

Shapes shapes_of(const std::vector<ggml_tensor *> & tensors) {
    std::vector<Shape> shapes;
    for (const ggml_tensor * tensor : tensors) {
        const bool cache = Levels::cache_layer(tensor->view_src ? tensor->view_src : tensor) != Levels::NONE;
        if (cache || tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor)) {
            return std::nullopt;
        }
        shapes.push_back({ tensor->ne[0], tensor->ne[1], tensor->ne[2], tensor->ne[3] });
    }
    return shapes;
}

std::optional<Crossing> around_token_axis(const Shape & narrow, const Shape & wide, const Shape & single) {
    Crossing crossing = { 1, 1 };
    int      axes     = 0;
    for (int d = 0; d < GGML_MAX_DIMS; d++) {
        if (narrow[d] == WIDTHS[0] && wide[d] == WIDTHS[1]) {
            axes++;
        } else if (narrow[d] == wide[d]) {
            (axes ? crossing.outer : crossing.inner) *= narrow[d];
        } else {
            return std::nullopt;
        }
    }
    const bool same = single[0] * single[1] * single[2] * single[3] == crossing.inner * crossing.outer;
    return axes == 1 && same ? std::optional(crossing) : std::nullopt;
}

// `seen` has the shapes at each of WIDTHS. Empty if the cut is not legal.
std::vector<Crossing> layout(const std::vector<Shapes> & seen) {
    for (const Shapes & shapes : seen) {
        if (!shapes || shapes->size() != seen[0]->size()) {
            return {};
        }
    }
    std::vector<Crossing> tensors;
    for (size_t t = 0; t < seen[0]->size(); t++) {
        const auto crossing = around_token_axis((*seen[0])[t], (*seen[1])[t], (*seen[2])[t]);
        if (!crossing) {
            return {};
        }
        tensors.push_back(*crossing);
    }
    return tensors;
}

struct Survey : llama_stage_i {
    Adapters                             adapters;
    bool                                 reading = false;
    std::map<int, std::vector<Shapes>>   cuts;
    std::map<std::string, std::set<int>> weights;
    std::vector<int>                     taps;
    std::vector<double>                  work;
    std::map<std::string, size_t>        work_by_type;
    std::map<const ggml_tensor *, int>   caches;
    std::set<const ggml_tensor *>        states;             // the caches that are recurrent
    std::vector<size_t>                  journal_bytes;      // for each layer and slot
    bool                                 replayable = true;  // whether a journal can take every state back
    bool                                 in_cell_order  = false;  // whether the last graph attends with no list of cells
    Divider                              divider;
    int                                  unchanged = 0;  // how many graphs its scheme has suited
    json                                 dividing;

    explicit Survey(const json & options) : adapters(options.value("adapters", json::object())) {}

    void load_weights(llama_model &) override {}

    size_t growth() const override { return adapters.growth(); }

    ggml_backend_dev_t device(int, ggml_backend_dev_t planned) const override { return planned; }

    void edit_graph(llm_graph_result & result, const llm_graph_params & params) override {
        ggml_tensor ** nodes = ggml_graph_nodes(result.get_gf());
        in_cell_order        = std::any_of(nodes, nodes + ggml_graph_n_nodes(result.get_gf()), [](const ggml_tensor * node) {
            return node->op == GGML_OP_FLASH_ATTN_EXT && !node->src[5];
        });
        if (!reading) {
            return;
        }
        const int    n_layer = params.model->hparams.n_layer();
        const Levels levels(result.get_gf(), n_layer, layer_inputs(result, taps));
        unchanged = divider.learn(result.get_gf(), params.model->vocab.n_tokens()) ? 1 : unchanged + 1;
        if (params.ubatch.n_tokens == 1) {
            dividing = divider.describe(result.get_gf(), result.t_logits, levels, n_layer);
        }
        work.assign(n_layer, 0);
        work_by_type.clear();
        read_recurrences(result.get_gf(), n_layer);
        for (int layer = 0; layer < n_layer; layer++) {
            if (layer > 0) {
                cuts[layer].push_back(shapes_of(levels.crossing(layer)));
            }
            for (const ggml_tensor * tensor : levels.needed(layer, layer + 1)) {
                read(tensor, layer, levels.of(tensor) == layer);
            }
        }
    }

    void read_recurrences(ggml_cgraph * graph, int n_layer) {
        const Recurrences recurrences(graph);
        const int         nodes = ggml_graph_n_nodes(graph) + Journal::NODES * recurrences.found.size();
        replayable &= recurrences.all && nodes < ggml_graph_size(graph);
        states = recurrences.caches;
        journal_bytes.assign(n_layer, 0);
        for (const Recurrence & recurrence : recurrences.found) {
            journal_bytes.at(Levels::cache_layer(recurrence.cache)) += Journal::bytes_a_slot(recurrence);
        }
    }

    void read(const ggml_tensor * tensor, int layer, bool own) {
        if (Levels::is_weight(tensor)) {
            weights[tensor->name].insert(layer);
        } else if (own && Levels::cache_layer(tensor) != Levels::NONE) {
            caches[tensor] = layer;
        } else if (own && work_of(tensor)) {
            work[layer] += work_of(tensor);
            work_by_type[ggml_type_name(tensor->src[0]->type)] += work_of(tensor);
        }
    }
};

// The working memory of a stage, which grows with the slots that a frame can reach.
size_t scratch_bytes(llama_model & model, Adapters & adapters, const json & options, bool pooled) {
    const llama_context_ptr context = open_context(&model, context_params(options, pooled));
    size_t                  bytes   = output_bytes(model, options);
    adapters.assume_widest(*context);
    for (const auto & [type, use] : context->memory_breakdown()) {
        bytes += use.compute;
    }
    return bytes;
}

json survey(const std::string & header, const json & options) {
    Survey             found(options);
    ggml_backend_dev_t no_gpus[] = { nullptr };
    llama_model_params params    = model_params(options);
    params.stage                 = &found;
    params.devices               = no_gpus;
    params.no_alloc              = true;
    params.use_extra_bufts       = false;
    const llama_model_ptr model  = open_model(header, params);
    const auto &          shape  = model->hparams;
    if (llama_model_has_encoder(model.get()) || llama_model_is_diffusion(model.get()) ||
        (!shape.causal_attn && (shape.n_layer_decision > 0 || model->arch == LLM_ARCH_WAVTOKENIZER_DEC))) {
        throw std::runtime_error("the " + model->arch_name() + " architecture does not generate a token at a time, embed or rerank");
    }
    check_reranker(*model);
    found.adapters.join(*model);
    const auto pooling = pooling_of(*model);
    const bool encoder = pooling != LLAMA_POOLING_TYPE_NONE;
    // A graph for one sequence can only be built over the cache of one.
    json one_slot             = options;
    one_slot["slots"]         = 1;
    one_slot["exact"]         = false;
    llama_context_ptr context = open_context(model.get(), context_params(one_slot, false));
    const bool        cached  = context->get_memory();
    if (!cached && shape.causal_attn) {
        throw std::runtime_error("the " + model->arch_name() + " architecture keeps no cache to generate from");
    }
    const Caches kind(context.get());
    bool       pooled    = must_pool(*model) || !(kind.indexed || kind.opaque);
    size_t     scratch   = scratch_bytes(*model, found.adapters, options, pooled);
    if (shape.causal_attn && pooled && found.in_cell_order && !must_pool(*model)) {
        // Latent attention would read the whole pool, in an order that depends on the other slots.
        pooled  = false;
        scratch = scratch_bytes(*model, found.adapters, options, pooled);
    }
    // With no cache, an input's tokens are neighbours in the frame, and the others are masked.
    const bool listed = !cached || (pooled && !found.in_cell_order);
    const bool slides = kind.sliding && has_slid_past(model.get(), 0, options.at("context").get<int>() - 1);
    if (kind.sliding && !pooled && options.at("exact")) {
        one_slot["exact"] = true;  // which keeps the whole context
        context           = open_context(model.get(), context_params(one_slot, false));
    }

    // An attached drafter's cache and buffers are the last layer's to hold.
    size_t attached_bytes = 0;
    if (options.at("attached_tokens") > 0) {
        std::optional<SideFile> side;
        if (options.contains("attached")) {
            found.taps = side.emplace(options.at("attached"), nullptr, params).taps(*model);
        }
        const llama_context_params shared = context_params(options, pooled);
        const llama_context_ptr    target = open_context(model.get(), shared);
        const llama_context_ptr    own    = open_attached(side ? side->model() : model.get(), target.get(), shared);
        for (const auto & [type, use] : own->memory_breakdown()) {
            attached_bytes += use.context + use.compute;
        }
        if (side && found.taps.empty()) {  // it may attend to the model's caches, at the leader
            std::copy_if(side->leaves.begin(), side->leaves.end(), std::inserter(found.divider.whole, found.divider.whole.end()),
                         [](const std::string & name) { return name.rfind("cache_", 0) == 0; });
        }
    }

    found.adapters.assume_widest(*context);
    found.reading                = true;
    found.divider.divides_caches = !(kind.indexed || kind.opaque);
    for (const auto & [name, tensor] : model->tensors_by_name) {
        found.divider.stored.insert(name);
    }
    while (found.unchanged < int(std::size(WIDTHS))) {
        found.cuts.clear();
        for (const int64_t width : WIDTHS) {
            context->graph_reserve(width, 1, width, cached ? context->get_memory()->init_full().get() : nullptr, true);
        }
    }

    json cuts = json::object();
    for (const auto & [layer, seen] : found.cuts) {
        if (const auto tensors = layout(seen); !tensors.empty()) {
            cuts[std::to_string(layer)] = tensors;
        }
    }
    const size_t        slots     = options.at("slots");
    const bool          journaled = kind.recurrent && found.replayable;
    std::vector<size_t> cache_bytes(shape.n_layer()), checkpoint_bytes(shape.n_layer());
    for (const auto & [tensor, layer] : found.caches) {
        const bool fleeting = kind.opaque || found.states.count(tensor) || (slides && (shape.is_swa(layer) || !shape.is_swa_any()));
        cache_bytes[layer] += ggml_nbytes(tensor) * slots;
        checkpoint_bytes[layer] += fleeting ? ggml_nbytes(tensor) / (1 + llama_n_rs_seq(context.get())) : 0;
    }
    for (size_t layer = 0; journaled && options.at("drafts") && layer < cache_bytes.size(); layer++) {
        cache_bytes[layer] += found.journal_bytes[layer] * slots;
    }
    cache_bytes.back() += attached_bytes;
    const int rewind = journaled                     ? (options.at("drafts") ? Journal::REWIND : 0) :
                       kind.recurrent || kind.opaque ? llama_n_rs_seq(context.get()) :
                       slides                        ? LLAMA_SWA_REWIND :
                                                       options.at("context").get<int>();
    // More sequences cost no memory only where they draw on one pool of cells, or have none.
    const bool packable = pooled && !(kind.sliding || kind.recurrent);
    const int  packs    = !encoder ? 0 : !packable ? 1 : std::max<int>(1, std::min<int>(INPUTS, options.at("width")) / slots);
    const bool averages = pooling_in_graph(*model) == LLAMA_POOLING_TYPE_MEAN ||
                          (pooling == LLAMA_POOLING_TYPE_RANK && shape.pooling_type_cls == LLAMA_POOLING_TYPE_MEAN);
    return {
        { "architecture", model->arch_name() },
        { "purpose", !encoder ? "generate" : pooling == LLAMA_POOLING_TYPE_RANK ? "rerank" : "embed" },
        { "causal", shape.causal_attn },
        { "packs", packs },
        { "averages", averages },
        { "layers", shape.n_layer() },
        { "mtp_layers", shape.n_layer_all - shape.n_layer() },
        { "context", shape.n_ctx_train },
        { "vocabulary", model->vocab.n_tokens() },
        { "mtp", shape.n_layer_nextn > 0 && shape.router_layer < 0 },
        { "taps", found.taps },
        { "cuts", cuts },
        { "weights", found.weights },
        { "work_bytes", std::vector<size_t>(found.work.begin(), found.work.end()) },
        { "work_by_type", found.work_by_type },
        { "cache_bytes", cache_bytes },
        { "attached_bytes", attached_bytes },
        { "dividing", found.dividing },
        { "scratch_bytes", scratch },
        { "checkpoint_bytes", checkpoint_bytes },
        { "slides", slides },
        { "opaque", kind.opaque || (kind.recurrent && !journaled) },
        { "journaled", journaled },
        { "indexed", kind.indexed },
        { "pooled", pooled },
        { "listed", listed },
        { "rewind", rewind },
        { "flash_attention", context->get_cparams().flash_attn && kernels::available() },
        { "window_kernels", kernels::available() },
    };
}

}  // namespace

const char * sm_survey(const char * header_path, const char * options) {
    return guarded([&] { return reply_json(survey(header_path, json::parse(options))); });
}
