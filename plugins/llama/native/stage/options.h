// Turns `StageOptions`, as JSON, into llama.cpp's parameters: the same for a dry run and a stage.
#pragma once

#include "llama-cpp.h"
#include "support.h"

namespace stagemesh {

llama_model_params model_params(const json & options);

// With `pooled`, the slots share one cache, so that windows of any widths go through in one pass.
llama_context_params context_params(const json & options, bool pooled);

llama_model_ptr   open_model(const std::string & path, const llama_model_params & params);
llama_context_ptr open_context(llama_model * model, llama_context_params params);

// Whether the slots must share one pool: llama.cpp reserves some graphs for one sequence, and aborts otherwise.
bool must_pool(const llama_model & model);

// Whether its slots share a pool, and these devices would do better without one.
bool pool_is_dear(const llama_context & context);

// Of what the widest frame gives back, which lies in RAM.
size_t output_bytes(const llama_model & model, const json & options);

}  // namespace stagemesh
