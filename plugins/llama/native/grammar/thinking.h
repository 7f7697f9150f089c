// Where an answer reasons, and the budget that ends it. See Thinking in stagemesh_llama/grammar/constraint.py.
#pragma once

#include "chat.h"
#include "llguidance.h"
#include "support.h"

namespace stagemesh {

// Null unless `parser` can read reasoning in the answer.
json describe_thinking(const llama_vocab * vocab, const common_chat_templates * templates, const common_chat_params & params,
                       const common_chat_parser_params & parser);

// Counts an answer's tokens of reasoning. It depends on the tokens alone, so it can be built again from them.
class Budget {
  public:
    Budget(const Alphabet & alphabet, const json & thinking, int tokens);

    void accept(llama_token token);

    // The reasoning is going on, and has had all its tokens.
    bool spent() const { return inside && left <= 0; }

    // Whether it was spent in the middle of a character, and whether this token adds only to that.
    bool overruns() const { return spent() && lacking > 0; }
    bool continues_character(llama_token token) const;

    // The ways to end the reasoning from here, with the best first.
    std::vector<llama_tokens> closings() const;

  private:
    void follow_tags();

    const Alphabet &               alphabet;
    const std::string              start, answer;
    const std::vector<std::string> ends;
    const bool                     repeats;

    bool         inside, may_start, again = false;
    int          left;
    int          lacking = 0;  // bytes of the last character
    std::string  recent;       // since the last tag, as far back as a tag is long
    llama_tokens latest;       // likewise
};

}  // namespace stagemesh
