// Tokens that are found in a text by how they are spelt, before the rest is tokenized.
#pragma once

#include "llama.h"

#include <array>
#include <deque>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

namespace stagemesh {

class Spellings {
  public:
    struct Match {
        size_t      size  = 0;
        llama_token token = LLAMA_TOKEN_NULL;
    };

    void add(std::string text, llama_token token) {
        if (!text.empty()) {
            lengths_by_first_byte[uint8_t(text[0])].insert(text.size());
            tokens.emplace(texts.emplace_back(std::move(text)), token);
        }
    }

    // The longest that `text`, which is not empty, starts with.
    Match at(std::string_view text) const {
        for (const size_t length : lengths_by_first_byte[uint8_t(text[0])]) {
            if (const auto found = tokens.find(text.substr(0, length)); found != tokens.end()) {
                return { found->first.size(), found->second };
            }
        }
        return {};
    }

  private:
    std::deque<std::string>                           texts;
    std::unordered_map<std::string_view, llama_token> tokens;
    std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte;
};

}  // namespace stagemesh
