// A vocabulary and its chat template.
#pragma once

#include "chat.h"
#include "llama-cpp.h"
#include "grammar/llguidance.h"
#include "wordpiece.h"

#include <optional>
#include <string_view>

struct sm_tokenizer {
    sm_tokenizer(const char * path, const char * chat_template);

    // Puts a mark inside whatever spells a control token. The mark survives any template.
    std::string disguise(std::string_view text) const;

    // Reads no control token. A `framed` text gets the special tokens that the model wants around it.
    llama_tokens tokenize_text(const std::string & text, bool framed) const;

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
    llama_tokens              opening, closing;  // what goes before and after a text, if anything

  private:
    stagemesh::Spellings                       spellings;  // of the controls
    std::optional<stagemesh::WordPiece>        word_pieces;
    bool                                       spaces_only_the_start;
    std::string                                mark;
    mutable std::optional<stagemesh::Alphabet> letters;
};
