#include "adapters.h"

#include "llama-context.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>

namespace stagemesh {
namespace {

// See `MOST_ADAPTERS` in stagemesh/windows.py.
constexpr size_t MOST = 8;

bool ends_with(const std::string & text, const std::string & end) {
    return text.size() >= end.size() && text.compare(text.size() - end.size(), end.size(), end) == 0;
}

std::string text_of(const gguf_context & header, const char * key) {
    const int64_t at = gguf_find_key(&header, key);
    return at >= 0 && gguf_get_kv_type(&header, at) == GGUF_TYPE_STRING ? gguf_get_val_str(&header, at) : "";
}

void check_kind(const gguf_context & header, const llama_model & model) {
    const std::string type = text_of(header, "general.type"), architecture = text_of(header, "general.architecture");
    if (architecture == "clip") {
        throw std::runtime_error("it is a projector, for images. Give it with --mmproj");
    }
    if (architecture == "controlvector" || type == "imatrix") {
        throw std::runtime_error("it is " + std::string(type == "imatrix" ? "an importance matrix" : "a control vector") +
                                 ". Only LoRA adapters can be applied");
    }
    if (type != "adapter") {
        throw std::runtime_error("it is a whole model, and no adapter. Serve it with --model");
    }
    if (const std::string kind = text_of(header, "adapter.type"); kind != "lora") {
        throw std::runtime_error("its kind is '" + kind + "'. Only LoRA adapters can be applied");
    }
    if (gguf_find_key(&header, "adapter.alora.invocation_tokens") >= 0) {
        throw std::runtime_error("it is an activated LoRA, which is for only a part of a prompt. Serve it with llama-server");
    }
    if (architecture != model.arch_name()) {
        throw std::runtime_error("it was made for the " + architecture + " architecture, and the model's is " + model.arch_name() +
                                 ". Give it to the model that it was trained on");
    }
}

std::string shape_of(int64_t columns, int64_t rows, int64_t matrices) {
    return (matrices > 1 ? std::to_string(matrices) + " of " : "") + std::to_string(rows) + " by " + std::to_string(columns);
}

// llama.cpp would abort on some of these, once it built a graph.
void check_pair(const llama_model & model, const std::string & name, const ggml_tensor * a, const ggml_tensor * b) {
    const auto          other = [](const std::string & how) {
        return std::runtime_error("it was made for another model: " + how + ". Give it to the one that it was trained on");
    };
    const ggml_tensor * base  = model.get_tensor(name.c_str());
    if (!a || !b) {
        throw std::runtime_error("it has only one of the two matrices for " + name + ". Convert it again");
    }
    if (!base) {
        throw other("it changes " + name + ", which this one does not have");
    }
    const bool table = ends_with(name, "token_embd.weight");  // whose `a` has a row for each token
    if (a->ne[table ? 0 : 1] != b->ne[0] || a->ne[2] != b->ne[2] || a->ne[3] != 1 || b->ne[3] != 1 || ggml_is_empty(a)) {
        throw std::runtime_error("its two matrices for " + name + " do not fit each other. Convert it again");
    }
    const std::string own    = table ? shape_of(b->ne[1], a->ne[1], a->ne[2]) : shape_of(a->ne[0], b->ne[1], a->ne[2]);
    const std::string models = shape_of(base->ne[0], base->ne[1], base->ne[2]);
    if (own != models) {
        throw other("its " + name + " is " + own + ", and the model's is " + models);
    }
    if ((table && model.output && name == model.output->name) || model.hdmd.inverse_blocks.count(name)) {
        throw std::runtime_error("it changes the token embeddings, which llama.cpp cannot do where they are the output layer too, "
                                 "or are rotated. Merge it into the model, and serve that");
    }
}

void apply_alone(llama_context & context, llama_adapter_lora * adapter) {
    float scale = 1;
    context.set_adapters_lora(&adapter, adapter ? 1 : 0, &scale);
    context.sched_reserve();
}

}  // namespace

// A graph has its adapters and their scales built in.
class Adapters::Guard : public llm_graph_input_i {
  public:
    explicit Guard(const Mix & chosen) : chosen(chosen), built(chosen) {}

    void set_input(const llama_ubatch *) override {}

    bool can_reuse(const llm_graph_params &) override { return chosen == built; }

  private:
    const Mix & chosen;
    const Mix   built;
};

void Adapters::join(llama_model & model, const std::function<void()> & load) {
    for (const auto & [key, header] : headers.items()) {
        read(model, key, header);
        if (carriers.size() < MOST) {
            carriers.push_back(std::make_unique<llama_adapter_lora>(&model));
        }
    }
    const size_t own = model.tensors_by_name.size();
    model.tensors_by_name.insert(model.tensors_by_name.end(), tensors.begin(), tensors.end());
    load();
    model.tensors_by_name.resize(own);  // which sets the size of every graph
}

void Adapters::read(llama_model & model, const std::string & key, const std::string & path) {
    ggml_context *         described = nullptr;
    const gguf_context_ptr header(gguf_init_from_file(path.c_str(), { true, &described }));
    if (!header) {
        throw std::runtime_error(with_logged_errors("an adapter's header is damaged"));
    }
    llama_adapter_lora & adapter = by_key.try_emplace(key, &model).first->second;
    adapter.ctxs.emplace_back(described);
    check_kind(*header, model);
    const int64_t alpha = gguf_find_key(header.get(), "adapter.lora.alpha");
    if (alpha >= 0 && gguf_get_kv_type(header.get(), alpha) != GGUF_TYPE_FLOAT32) {
        throw std::runtime_error("its alpha is not a float. Convert it again");
    }
    adapter.alpha = alpha < 0 ? 0 : gguf_get_val_f32(header.get(), alpha);

    for (ggml_tensor * tensor = ggml_get_first_tensor(described); tensor; tensor = ggml_get_next_tensor(described, tensor)) {
        const std::string own = tensor->name, base = own.substr(0, own.rfind('.'));
        const bool        first = ends_with(own, ".lora_a");
        if (!first && !ends_with(own, ".lora_b")) {
            if (ends_with(own, "_norm.weight")) {  // llama.cpp leaves these out too
                continue;
            }
            throw std::runtime_error("it holds " + own + ", which is no part of a LoRA. Merge it into the model, and serve that");
        }
        if (!adapter.ab_map.count(base)) {
            check_pair(model, base, ggml_get_tensor(described, (base + ".lora_a").c_str()), ggml_get_tensor(described, (base + ".lora_b").c_str()));
        }
        (first ? adapter.ab_map[base].a : adapter.ab_map[base].b) = beside(model.get_tensor(base.c_str()), tensor);
        tensors.emplace_back("adapter/" + key + "/" + own, tensor);
    }
}

// Makes it a weight with no data yet, in the memory of the matrix that it changes. llama.cpp's repacking is left out.
ggml_tensor * Adapters::beside(const ggml_tensor * base, ggml_tensor * tensor) {
    ggml_backend_buffer_type_t type   = ggml_backend_buffer_get_type(base->buffer);
    ggml_backend_dev_t         device = ggml_backend_buft_get_device(type);
    type = !device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ? ggml_backend_cpu_buffer_type() : type;
    ggml_backend_buffer_ptr & empty = placeholders[type];
    if (!empty) {
        empty.reset(ggml_backend_buft_alloc_buffer(type, 0));
        ggml_backend_buffer_set_usage(empty.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    tensor->buffer = empty.get();
    return tensor;
}

// llama.cpp allows eight nodes for each tensor, and an adapter adds four.
size_t Adapters::growth() const {
    return 1 + (std::min(headers.size(), MOST) + 1) / 2;
}

void Adapters::assume_widest(llama_context & context) {
    if (carriers.empty()) {
        return;
    }
    llama_adapter_lora & widest = *carriers[0];
    widest.alpha                = 0;
    for (const auto & [key, adapter] : by_key) {
        for (const auto & [base, pair] : adapter.ab_map) {
            llama_adapter_lora_weight & kept = widest.ab_map[base];
            kept                             = !kept.b || kept.b->ne[0] < pair.b->ne[0] ? pair : kept;
        }
    }
    apply_alone(context, &widest);
}

void Adapters::reserve(llama_context & context) {
    for (auto & [key, adapter] : by_key) {
        apply_alone(context, &adapter);
    }
    apply_alone(context, nullptr);
}

void Adapters::edit_graph(llm_graph_result & result, const llm_graph_params & params) {
    if (!by_key.empty()) {
        applied = const_cast<llama_adapter_loras *>(params.loras);
        result.add_input(std::make_unique<Guard>(chosen));
    }
}

// The context's own setter would plan its memory again, and drop the graphs that are kept. And llama.cpp
// sums adapters in the order of a table of their addresses, which differs from one process to the next.
// So the table gets carriers, and each is then given the adapter whose turn it has.
void Adapters::choose(const Mix & mix) {
    if (mix == chosen) {
        return;
    }
    const auto unknown = [&](const auto & each) { return !by_key.count(each.first); };
    if (mix.size() > carriers.size() || std::any_of(mix.begin(), mix.end(), unknown)) {
        throw std::runtime_error("a window names an adapter that this stage does not have");
    }
    applied->clear();
    for (size_t i = 0; i < mix.size(); i++) {
        applied->emplace(carriers[i].get(), 0);
    }
    auto next = mix.begin();
    for (auto & [carrier, scale] : *applied) {
        const llama_adapter_lora & adapter = by_key.at(next->first);
        carrier->ab_map                    = adapter.ab_map;
        carrier->alpha                     = adapter.alpha;
        scale                              = next++->second;
    }
    chosen = mix;
}

}  // namespace stagemesh
