// Holds one answer to its grammar and its budget for reasoning. See Constraint in stagemesh_llama/grammar/constraint.py.
#pragma once

#include "llguidance.h"
#include "support.h"
#include "thinking.h"

#include <optional>
#include <regex>
#include <set>

namespace stagemesh {

class Constraint {
  public:
    // A `reasoning_budget` of -1 is no limit.
    Constraint(const Alphabet & alphabet, const json & given, int reasoning_budget);

    // A few microseconds, where a mask can take a millisecond. So draw first, and then ask.
    bool allows(llama_token token) const;

    // Gives each token that may not come next a logit of minus infinity. Throws if none is left.
    void mask(float * logits);

    void accept(llama_token token);

    // Tokens that it leaves no choice about, from here on.
    std::vector<llama_token> forced();

    // Does the most work that the grammar can ask for before its first token.
    void rehearse();

  private:
    // Keeps the matchers that allow these tokens, which they take. False if there is none.
    bool advance(const std::vector<llama_token> & tokens);
    bool is_unusual(llama_token token) const;
    bool fits_grammar(llama_token token) const;
    void mask_for_grammar(float * logits);
    void mask_for_budget(float * logits) const;
    void close_if_due();
    void compile();
    void watch(const std::string & piece);
    void follow_thinking();

    const Alphabet &               alphabet;
    const std::vector<std::string> grammars;
    std::vector<Matcher>           matchers;  // of those that still fit; none until a trigger

    std::optional<std::set<llama_token>> visible;
    std::vector<std::string>             words, thinking_ends;
    std::vector<std::regex>              patterns;
    std::string                          thinking_start;

    std::optional<Budget> budget;
    llama_tokens          closing;  // what is still to come of the tokens that end the reasoning
    bool                  owes_answer = false;  // its reasoning was cut short, and nothing has been said since

    std::string recent;  // the end of the text in which a trigger is looked for
    bool        from_start = true, thinking = false, thinking_repeats = false;
};

}  // namespace stagemesh
