#include "llguidance.h"

#include "common.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace stagemesh {

namespace {

// The layouts of LlgTokenizerInit and LlgConstraintInit in the version that pyproject.toml pins.
struct TokenizerInit {
    uint32_t         size, end;
    const uint32_t * lengths;
    const char *     bytes;
    const char *     json;
    bool             needs_whole_characters;
    size_t (*tokenize)(const void * self, const char * text, size_t size, llama_token * tokens, size_t room);
    bool         greedy;
    const void * self;
    const void * slices;
};

struct MatcherInit {
    const void * tokenizer;
    uint32_t     buffered_log_level, printed_log_level;
    bool         fast_forward, backtrack;
    size_t       items_in_a_row;
    uint64_t     initial_lexer_fuel, step_lexer_fuel;
    size_t       step_items, lexer_states, grammar_size;
    bool         precompute, verbose_errors;
};

std::string library_path;

void * symbol(const char * name) {
    static void * const library = dlopen(library_path.c_str(), RTLD_LAZY);
    void * const        found   = library ? dlsym(library, name) : nullptr;
    if (!found) {
        throw std::runtime_error(std::string("llguidance has no ") + name + " in '" + library_path + "'. Install stagemesh again");
    }
    return found;
}

#define LLG(result, name, ...) \
    ([] { static const auto function = reinterpret_cast<result (*)(__VA_ARGS__)>(symbol("llg_" #name)); return function; }())

constexpr size_t MAX_FORCED = 64;

// Only a mask renews the lexer's allowance of work, which each token of a counted string draws on.
constexpr size_t MAX_WITHOUT_MASK = 512;

// llguidance asks for the tokens of all forced text at each step, and only the first are used.
constexpr size_t MAX_SPELT_BYTES = 512;

}  // namespace

void locate_llguidance(const std::string & path) {
    library_path = path;
}

Alphabet::Alphabet(const llama_vocab * vocab, size_t kept) : vocab(vocab), size(llama_vocab_n_tokens(vocab)), kept(kept) {
    for (llama_token token = 0; token < size; token++) {
        pieces.push_back(common_token_to_piece(vocab, token, true));
        if (pieces.back().empty() || llama_vocab_is_eog(vocab, token) ||
            llama_vocab_get_attr(vocab, token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) {
            unusual.push_back(token);
        }
    }
    for (int byte = 0; byte < 256; byte++) {
        pieces.emplace_back(1, char(byte));
    }
    pieces.push_back("\xFF" "end");  // that byte marks a token that is not text

    std::string           bytes;
    std::vector<uint32_t> lengths;
    for (const std::string & piece : pieces) {
        bytes += piece;
        lengths.push_back(piece.size());
    }
    const auto tokenize = [](const void * self, const char * text, size_t length, llama_token * tokens, size_t room) noexcept {
        const auto spelt = static_cast<const Alphabet *>(self)->spell({ text, length });
        std::copy_n(spelt.begin(), std::min(spelt.size(), room), tokens);
        return spelt.size();
    };
    const TokenizerInit init = { uint32_t(pieces.size()), uint32_t(end()), lengths.data(), bytes.data(), nullptr, true, tokenize, false, this, nullptr };
    char                error[512];
    void * const        made = LLG(void *, new_tokenizer, const TokenizerInit *, char *, size_t)(&init, error, sizeof error);
    if (!made) {
        throw std::runtime_error(std::string("llguidance cannot read the vocabulary: ") + error);
    }
    handle = { made, LLG(void, free_tokenizer, void *) };
}

std::vector<llama_token> Alphabet::spell(std::string_view text) const {
    size_t length = std::min(text.size(), MAX_SPELT_BYTES);
    while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) {
        length--;
    }
    // SentencePiece puts a space before a text. A line break takes it, and is then left out.
    const std::string        lead = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_BPE ? "" : "\n";
    std::vector<llama_token> tokens;
    try {
        tokens = common_tokenize(vocab, lead + std::string(text.substr(0, length)), false, true);
    } catch (const std::exception &) {
        // The vocabulary lacks one of its bytes.
    }
    auto first = tokens.begin();
    for (bool led = lead.empty(); !led && first != tokens.end(); first++) {
        led = pieces[*first].find('\n') != std::string::npos;
    }
    std::vector<llama_token> spelt;
    for (; first != tokens.end() && !pieces[*first].empty() && text.substr(0, pieces[*first].size()) == pieces[*first]; first++) {
        spelt.push_back(*first);
        text.remove_prefix(pieces[*first].size());
    }
    for (const char byte : text) {
        spelt.push_back(of_byte(byte));
    }
    return spelt;
}

std::shared_ptr<void> Alphabet::compile(const std::string & lark) const {
    MatcherInit init = {};
    LLG(void, constraint_init_set_defaults, MatcherInit *, const void *)(&init, handle.get());
    init.buffered_log_level = init.printed_log_level = 0;
    init.verbose_errors                              = false;  // they quote the answer
    // A format is matched a character at a time, with items for each of up to 256 tools.
    init.items_in_a_row = 20'000;
    init.step_items     = 1'000'000;
    return { LLG(void *, new_matcher, const MatcherInit *, const char *, const char *)(&init, "lark", lark.c_str()),
             LLG(void, free_matcher, void *) };
}

Matcher::Matcher(const Alphabet & alphabet, const std::string & lark) {
    auto &     compiled = alphabet.compiled;
    const auto known    = std::find_if(compiled.begin(), compiled.end(), [&](const auto & each) { return each.first == lark; });
    if (known == compiled.end()) {
        compiled.emplace_front(lark, alphabet.compile(lark));
    } else {
        compiled.splice(compiled.begin(), compiled, known);
    }
    handle = { LLG(void *, clone_matcher, void *)(compiled.front().second.get()), LLG(void, free_matcher, void *) };
    compiled.resize(std::min(compiled.size(), alphabet.kept));
    check(0);
}

int Matcher::check(int result) const {
    if (const char * error = LLG(const char *, matcher_get_error, void *)(handle.get())) {
        throw std::runtime_error(std::string(error).substr(0, std::string_view(error).find("\n<non-verbose/>")));
    }
    return result;
}

bool Matcher::allows(const std::vector<llama_token> & tokens) const {
    const auto validate = LLG(int32_t, matcher_validate_tokens, void *, const llama_token *, size_t);
    return check(validate(handle.get(), tokens.data(), tokens.size())) == int(tokens.size());
}

bool Matcher::may_end() const {
    return check(LLG(bool, matcher_is_accepting, void *)(handle.get()));
}

void Matcher::accept(const std::vector<llama_token> & tokens) {
    check(LLG(int32_t, matcher_consume_tokens, void *, const llama_token *, size_t)(handle.get(), tokens.data(), tokens.size()));
    if ((since_mask += tokens.size()) > MAX_WITHOUT_MASK) {
        mask();
    }
}

const uint32_t * Matcher::mask() {
    since_mask = 0;
    check(LLG(int32_t, matcher_compute_mask, void *)(handle.get()));
    return LLG(const uint32_t *, matcher_get_mask, void *)(handle.get());
}

std::vector<llama_token> Matcher::forced() {
    std::vector<llama_token> tokens(MAX_FORCED);
    const auto               compute = LLG(int32_t, matcher_compute_ff_tokens, void *, llama_token *, size_t);
    tokens.resize(check(compute(handle.get(), tokens.data(), tokens.size())));
    return tokens;
}

}  // namespace stagemesh
