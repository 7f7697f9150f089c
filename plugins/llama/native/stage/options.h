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

// Whether attention, on these devices, reads every slot's cells, where it could read only its own.
bool reads_whole_pool(const llama_context & context);

}  // namespace stagemesh
