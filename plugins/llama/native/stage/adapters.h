// A model's LoRA adapters. llama.cpp's graph applies them, but they are loaded as the model's own weights are,
// so a stage holds only those of its layers. Each pass may take other adapters than the last.
#pragma once

#include "llama-adapter.h"
#include "window.h"

#include <functional>
#include <map>
#include <memory>

class llm_graph_result;
struct llm_graph_params;

namespace stagemesh {

class Adapters {
  public:
    // `headers` maps each one's key to a file that begins with its header.
    explicit Adapters(const json & headers) : headers(headers) {}

    // Throws for one that is not this model's. They are among the model's tensors while `load` runs.
    void join(llama_model & model, const std::function<void()> & load = [] {});

    // How many times as many nodes a graph may have.
    size_t growth() const;

    // For a survey or a measure: the context takes one that has, for each matrix, the highest rank that any has.
    void assume_widest(llama_context & context);

    // For a stage: builds the widest graph with each in turn, so that there is memory for it and its weights are noted.
    void reserve(llama_context & context);

    void edit_graph(llm_graph_result & result, const llm_graph_params & params);

    // For the next pass.
    void choose(const Mix & mix);

  private:
    class Guard;

    void          read(llama_model & model, const std::string & key, const std::string & header);
    ggml_tensor * beside(const ggml_tensor * base, ggml_tensor * tensor);

    const json                                                    headers;
    std::map<std::string, llama_adapter_lora>                     by_key;
    std::vector<std::pair<std::string, ggml_tensor *>>            tensors;  // by the names of their blobs
    std::map<ggml_backend_buffer_type_t, ggml_backend_buffer_ptr> placeholders;
    std::vector<std::unique_ptr<llama_adapter_lora>>              carriers;
    llama_adapter_loras *                                         applied = nullptr;  // the context's own
    Mix                                                           chosen;
};

}  // namespace stagemesh
