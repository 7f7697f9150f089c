// llguidance, the grammar engine. Its Python wheel also exports its C interface, which is loaded
// from there, so building this library needs no Rust.
#pragma once

#include "llama.h"

#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace stagemesh {

// The file that is loaded when the first Alphabet is made.
void locate_llguidance(const std::string & path);

// A vocabulary as llguidance sees it: all tokens are text. After the model's own come one for each
// byte, with which any text can be given to a matcher, and then the end.
class Alphabet {
  public:
    // It keeps this many of the latest grammars compiled.
    explicit Alphabet(const llama_vocab * vocab, size_t kept = 0);
    Alphabet(const Alphabet &) = delete;

    llama_token of_byte(char byte) const { return size + uint8_t(byte); }

    llama_token end() const { return size + 256; }

    // Tokens that spell exactly this text, and as far as possible those that the model would use.
    std::vector<llama_token> spell(std::string_view text) const;

    const llama_vocab *      vocab;
    const llama_token        size;
    std::vector<std::string> pieces;
    std::vector<llama_token> unusual;  // tokens that end an answer, control it or are empty

  private:
    friend class Matcher;

    std::shared_ptr<void> compile(const std::string & lark) const;

    std::shared_ptr<void> handle;
    const size_t          kept;

    mutable std::list<std::pair<std::string, std::shared_ptr<void>>> compiled;  // latest first
};

// One answer's place in a grammar. Past one of llguidance's limits on work, any method throws.
class Matcher {
  public:
    Matcher(const Alphabet & alphabet, const std::string & lark);

    bool allows(const std::vector<llama_token> & tokens) const;
    bool may_end() const;
    void accept(const std::vector<llama_token> & tokens);

    // A bit for each token. Where text is forced, only the usual token for it is set.
    const uint32_t * mask();

    // What must come next, as far as its tokens are certain.
    std::vector<llama_token> forced();

  private:
    int check(int result) const;

    std::shared_ptr<void> handle;
    size_t                since_mask = 0;  // tokens
};

}  // namespace stagemesh
