// The grammar of an answer's format, with a hole in the place of each schema.
#pragma once

#include "chat.h"
#include "support.h"

namespace stagemesh {

// See Format in stagemesh_llama/grammar/constraint.py. If `lazy`, the grammar starts where a call does.
json describe_format(common_peg_arena parser, bool lazy);

// Whether the parser has a place for the answer's schema.
bool holds_an_answer(const common_peg_arena & parser);

// Allows only white space where the parser had content.
void drop_content(common_peg_arena & parser);

}  // namespace stagemesh
