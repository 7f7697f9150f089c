// A vocabulary and its chat template.
#pragma once

#include "chat.h"
#include "llama-cpp.h"
#include "llguidance.h"

#include <array>
#include <optional>
#include <set>
#include <string_view>
#include <unordered_set>

struct sm_tokenizer {
    sm_tokenizer(const char * path, const char * chat_template);

    // Puts a mark inside whatever spells a control token. The mark survives any template.
    std::string disguise(std::string_view text) const;

    // Reads control tokens as such, except those that were disguised.
    // A text that `starts` or `ends` a prompt gets the special token that the model wants there.
    llama_tokens tokenize_prompt(std::string_view prompt, bool starts, bool ends) const;

    // Made at its first use, which takes about a microsecond for each token.
    const stagemesh::Alphabet & alphabet() const { return letters ? *letters : letters.emplace(vocab); }

    llama_model_ptr           model;
    const llama_vocab *       vocab;
    common_chat_templates_ptr templates;
    common_json               abilities;
    bool                      thinks = false;
    llama_tokens              controls;

  private:
    // The length of the longest control token that `text` starts with, or 0.
    size_t control_at(std::string_view text) const;

    std::unordered_set<std::string_view>              spellings;
    std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte;
    std::string                                       mark;
    mutable std::optional<stagemesh::Alphabet>        letters;
};
