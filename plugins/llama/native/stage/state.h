// One sequence's cache as bytes. Unlike llama.cpp's own functions, these leave out what other nodes hold.
#pragma once

#include "llama.h"

#include <functional>
#include <vector>

namespace stagemesh {

using Bytes = std::vector<uint8_t>;
using Put   = std::function<void(const void *, size_t)>;
using Get   = std::function<void(void *, size_t)>;  // throws if there are not so many

// With no `put`, it only counts.
size_t write_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Put & put);
void   read_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Get & get);

Bytes state_of(llama_context * context, llama_seq_id id, llama_state_seq_flags flags);
void  set_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Bytes & state);

}  // namespace stagemesh
