#include "share.h"

#include "../lazy_ram.h"
#include "../levels.h"
#include "ggml-impl.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace stagemesh {

Share::Share(const json & crew, Wires & wires, const Weights & weights) :
    wires(wires), weights(weights), alike(crew.at("alike")), scheme(crew.at("scheme")), runs(crew.at("edges")),
    layers(crew.at("cache_layers")) {}

std::vector<int64_t> Share::edges(const Origin & origin) const {
    if (&origin != &Division::LEADER) {
        return runs.at(std::to_string(origin.units));
    }
    std::vector<int64_t> all(wires.count + 1, 1);
    all[0] = 0;
    return all;
}

Run Share::own(const Origin & origin) const {
    const auto all = edges(origin);
    return { all.at(wires.rank), all.at(wires.rank + 1) };
}

void Share::allocate(ggml_tensor * tensor, ggml_context_ptr owner, ggml_backend_dev_t device) {
    device                 = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ? lazy_ram() : device;
    auto & [kept, buffer] = caches.emplace_back(std::move(owner), ggml_backend_buft_alloc_buffer_n(ggml_backend_dev_buffer_type(device), &tensor, 1));
    if (!buffer) {
        throw std::runtime_error(std::string("the caches do not fit in ") + ggml_backend_dev_name(device));
    }
    ggml_backend_buffer_clear(buffer.get(), 0);
}

void Share::make_cache(ggml_tensor * whole, ggml_backend_dev_t device) {
    const Origin & origin = scheme.caches.at(whole->name);
    if (const int64_t row = whole->ne[0] / origin.units * own(origin).size(); row > 0) {
        ggml_context_ptr context(ggml_init({ ggml_tensor_overhead(), nullptr, true }));
        ggml_tensor *    cache = ggml_new_tensor_4d(context.get(), whole->type, row, whole->ne[1], whole->ne[2], whole->ne[3]);
        allocate(ggml_set_name(cache, whole->name), std::move(context), device);
        whole->extra = cache;
    }
}

void Share::make_constant(ggml_tensor * constant, ggml_backend_dev_t device) {
    const std::string bytes = written_nowhere(constant);
    constant->buffer        = nullptr;
    constant->data          = nullptr;
    allocate(constant, nullptr, device);
    ggml_backend_tensor_set(constant, bytes.data(), 0, bytes.size());
    ggml_backend_buffer_set_usage(constant->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

void Share::add_bytes(std::map<std::string, size_t> & by_memory) const {
    for (const auto & [context, buffer] : caches) {
        by_memory[ggml_backend_buffer_name(buffer.get())] += ggml_backend_buffer_get_size(buffer.get());
    }
}

// llama.cpp spells out a fused op that a device lacks, and that node would then gather other tensors than the rest.
// So it is not told of them, and the CPU computes them. For attention that would copy the caches at every pass.
void Share::keep_fused_ops(llm_graph_result & result, const llm_graph_params & params) {
    if (std::exchange(flashed, params.cparams.flash_attn) && !flashed) {
        throw std::runtime_error("this GPU has no flash attention for the model's heads, so it cannot share a stage. "
                                 "Use --split-mode layer");
    }
    const auto is_small = [](const llm_graph_fused_node & node) {
        return node.op != LLM_FUSED_OP_FLASH_ATTN && node.op != LLM_FUSED_OP_FLASH_ATTN_KV_ROWS;
    };
    auto & fused = result.fused_nodes;
    fused.erase(std::remove_if(fused.begin(), fused.end(), is_small), fused.end());
}

void Share::edit_graph(llm_graph_result & result, const llm_graph_params & params) {
    if (!alike) {
        keep_fused_ops(result, params);
    }
    ggml_cgraph *  graph = result.get_gf();
    Fitter         fitter(false);
    const Division division(graph, scheme, fitter, alike);
    if (!division.refused.empty()) {
        throw std::runtime_error(std::string("this device cannot compute with a share of ") + (*division.refused.begin())->name +
                                 ". Use --split-mode layer");
    }
    std::for_each_n(graph->leafs, graph->n_leafs, [&](ggml_tensor * leaf) {
        if (division.divided.count(leaf) && !leaf->extra) {
            make_cache(leaf, params.model->dev_layer(Levels::cache_layer(leaf)));
        } else if (is_nowhere(leaf) && Levels::is_weight(leaf) && strrchr(leaf->name, 'l')) {  // named NAME_lL
            make_constant(leaf, params.model->dev_layer(atoi(strrchr(leaf->name, 'l') + 1)));
        }
    });
    rewrite(result, division, *this);
    // llama.cpp has tied some nodes to their layer's GPU, and a gathered one is now an op that only the CPU has.
    std::for_each_n(graph->nodes, alike ? 0 : graph->n_nodes, [&](ggml_tensor * node) {
        if (division.gathered.count(node) && ggml_backend_sched_get_tensor_backend(params.sched, node)) {
            ggml_backend_sched_set_tensor_backend(params.sched, node, params.backend_cpu);
        }
    });
}

}  // namespace stagemesh
