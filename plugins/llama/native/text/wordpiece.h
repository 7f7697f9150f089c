// BERT's tokenizer, as Hugging Face's `tokenizers` has it. llama.cpp's keeps only the first part of
// a character that decomposes, and drops marks that are no accents, so unlike words get one vector.
#pragma once

#include "spellings.h"

#include <vector>

namespace stagemesh {

class WordPiece {
  public:
    explicit WordPiece(const llama_model & model);

    // It reads no control token.
    std::vector<llama_token> tokenize(std::string_view text) const;

  private:
    std::string normalized(std::string_view text) const;
    void        add_words(std::string_view text, std::vector<llama_token> & tokens) const;
    void        add_word(std::string_view word, size_t characters, std::vector<llama_token> & tokens) const;

    bool        cleans, parts_chinese, lowers, strips;
    size_t      longest_word;
    llama_token unknown;
    Spellings   starts, continuations;
    Spellings   added_as_written, added_when_normalized;
};

}  // namespace stagemesh
