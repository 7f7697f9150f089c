// A grammar and its triggers, as they travel from the head to the last stage's sampler.
#pragma once

#include "chat.h"
#include "common.h"

#include <string>

namespace stagemesh {

// The empty string, if the chat has no grammar.
std::string write_constraint(const common_chat_params & chat);

// Sets the grammar's fields of `sampling`. An empty constraint changes nothing.
void apply_constraint(const std::string & constraint, const llama_vocab * vocab, common_params_sampling & sampling);

}  // namespace stagemesh
