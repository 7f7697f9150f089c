#include "constraint.h"

#include <algorithm>
#include <cmath>

namespace stagemesh {

static constexpr size_t NONE = std::string::npos;

// Longer than any trigger. Searching the whole answer at each token would be quadratic.
static constexpr size_t RECENT_BYTES = 256;

// A logit that loses to any real one.
static constexpr float BANNED = -1e4f;

Constraint::Constraint(const Alphabet & alphabet, const json & given, int reasoning_budget) :
    alphabet(alphabet), grammars(given.at("grammars").get<std::vector<std::string>>()) {
    given.at("words").get_to(words);
    if (const json & tags = given.at("thinking"); !tags.is_null()) {
        tags.at("start").get_to(thinking_start);
        tags.at("ends").get_to(thinking_ends);
        thinking = tags.at("open") && !thinking_start.empty();  // with no tag, a model may not reason at all
        tags.at("repeats").get_to(thinking_repeats);
    }
    for (const std::string pattern : given.at("patterns")) {
        patterns.emplace_back(pattern);
    }
    if (!given.at("visible").is_null()) {
        visible = given.at("visible").get<std::set<llama_token>>();
    }
    if (words.empty() && patterns.empty() && !grammars.empty()) {
        compile();
        if (!advance(given.at("opening").get<llama_tokens>())) {
            throw std::runtime_error("its text does not fit");
        }
    }
    if (reasoning_budget >= 0 && !given.at("thinking").is_null()) {
        budget.emplace(alphabet, given.at("thinking"), reasoning_budget);
        close_if_due();
    }
}

void Constraint::close_if_due() {
    if (!closing.empty() || !budget->spent() || budget->overruns()) {
        return;
    }
    for (const llama_tokens & tokens : budget->closings()) {
        const auto fits = [&](const Matcher & matcher) { return matcher.allows(tokens); };
        if (matchers.empty() || std::any_of(matchers.begin(), matchers.end(), fits)) {
            closing = tokens;
            return;
        }
    }
}

void Constraint::compile() {
    for (const std::string & grammar : grammars) {
        matchers.emplace_back(alphabet, grammar);
    }
}

bool Constraint::advance(const std::vector<llama_token> & tokens) {
    const auto refuses = [&](const Matcher & matcher) { return !matcher.allows(tokens); };
    matchers.erase(std::remove_if(matchers.begin(), matchers.end(), refuses), matchers.end());
    for (Matcher & matcher : matchers) {
        matcher.accept(tokens);
    }
    return !matchers.empty();
}

bool Constraint::allows(llama_token token) const {
    if (!closing.empty()) {
        return token == closing[0];
    }
    if (owes_answer && llama_vocab_is_eog(alphabet.vocab, token)) {
        return false;
    }
    return (!budget || !budget->overruns() || budget->continues_character(token)) && fits_grammar(token);
}

bool Constraint::is_unusual(llama_token token) const {
    return std::binary_search(alphabet.unusual.begin(), alphabet.unusual.end(), token);
}

bool Constraint::fits_grammar(llama_token token) const {
    const bool unusual = is_unusual(token);
    const bool hidden  = unusual && (alphabet.pieces[token].empty() || (visible && !visible->count(token)));
    return matchers.empty() || std::any_of(matchers.begin(), matchers.end(), [&](const Matcher & matcher) {
        if (unusual && llama_vocab_is_eog(alphabet.vocab, token)) {
            // Some formats close a call with a token that also ends the answer.
            return matcher.may_end() || (!hidden && matcher.allows({ token, alphabet.end() }));
        }
        return !hidden && matcher.allows({ token });
    });
}

void Constraint::mask(float * logits) {
    const bool overruled = !closing.empty() || (budget && budget->overruns());
    overruled || matchers.empty() ? mask_for_budget(logits) : mask_for_grammar(logits);
}

// The budget comes before a ban, which would otherwise leave no way to end the reasoning.
void Constraint::mask_for_budget(float * logits) const {
    for (llama_token token = 0; token < alphabet.size; token++) {
        logits[token] = allows(token) ? std::max(logits[token], BANNED) : -INFINITY;
    }
}

void Constraint::mask_for_grammar(float * logits) {
    std::vector<uint32_t> bits((alphabet.size + 31) / 32);
    for (Matcher & matcher : matchers) {
        std::transform(bits.begin(), bits.end(), matcher.mask(), bits.begin(), std::bit_or<>());
    }
    const auto set = [&](llama_token token) { return bits[token / 32] >> token % 32 & 1; };

    std::vector<llama_token> kept;
    auto                     unusual = alphabet.unusual.begin();
    for (llama_token token = 0; token < alphabet.size; token++) {
        const bool ask = unusual != alphabet.unusual.end() && *unusual == token;
        unusual += ask;
        if ((ask ? (set(token) || llama_vocab_is_eog(alphabet.vocab, token)) && allows(token) : set(token)) && logits[token] > -INFINITY) {
            kept.push_back(token);
        }
    }
    // The usual token for forced text may be banned, while others spell the same.
    for (llama_token token = 0, any = !kept.empty(); !any && token < alphabet.size; token++) {
        if (logits[token] > -INFINITY && allows(token)) {
            kept.push_back(token);
        }
    }
    if (kept.empty()) {
        throw std::runtime_error("no token that is not banned can go on with the answer's grammar, schema or tool call");
    }
    llama_token next = 0;
    for (const llama_token token : kept) {
        std::fill(logits + next, logits + token, -INFINITY);
        next = token + 1;
    }
    std::fill(logits + next, logits + alphabet.size, -INFINITY);
}

void Constraint::accept(llama_token token) {
    if (matchers.empty()) {
        watch(alphabet.pieces.at(token));
    } else if (!llama_vocab_is_eog(alphabet.vocab, token) && !advance({ token })) {
        throw std::runtime_error("the answer so far does not fit its grammar");
    }
    if (budget) {
        const bool as_told = !closing.empty() && closing[0] == token;
        closing.erase(closing.begin(), as_told ? closing.begin() + 1 : closing.end());
        const bool says = !is_unusual(token) && alphabet.pieces[token].find_first_not_of(" \t\r\n") != NONE;
        owes_answer     = as_told || (owes_answer && !says);
        budget->accept(token);
        close_if_due();
    }
}

std::vector<llama_token> Constraint::forced() {
    if (!closing.empty()) {
        return closing;
    }
    auto tokens = matchers.size() == 1 ? matchers[0].forced() : std::vector<llama_token>();
    tokens.erase(std::find_if(tokens.begin(), tokens.end(), [&](llama_token token) {
        return token >= alphabet.size || llama_vocab_is_eog(alphabet.vocab, token);
    }), tokens.end());
    return tokens;
}

void Constraint::rehearse() {
    if (matchers.empty()) {
        compile();
    }
    for (Matcher & matcher : matchers) {
        matcher.mask();
    }
}

// Leaves in `recent` only what follows the last change. An end tag stays, as it may be a trigger.
void Constraint::follow_thinking() {
    while (thinking || !thinking_start.empty()) {
        size_t at = thinking ? NONE : recent.find(thinking_start);
        if (!thinking_repeats && !(from_start && at == recent.find_first_not_of(" \t\r\n"))) {
            at = NONE;  // in the answer it is only text, and must not let a call go unchecked
        }
        for (size_t index = 0; thinking && index < thinking_ends.size(); index++) {
            at = std::min(at, recent.find(thinking_ends[index]));
        }
        if (at == NONE) {
            return;
        }
        recent.erase(0, thinking ? at : at + thinking_start.size());
        thinking   = !thinking;
        from_start = false;
    }
}

// A call that the model only mentions while it thinks does not start the grammar.
void Constraint::watch(const std::string & piece) {
    if (recent.size() > RECENT_BYTES) {
        recent.erase(0, recent.size() - RECENT_BYTES);
        from_start = false;
    }
    recent += piece;
    follow_thinking();
    if (thinking) {
        return;
    }
    size_t start = NONE;
    for (const std::string & word : words) {
        start = std::min(start, recent.find(word));
    }
    for (const std::regex & pattern : patterns) {
        const auto flags = from_start ? std::regex_constants::match_default : std::regex_constants::match_not_bol;
        if (std::smatch found; std::regex_search(recent, found, pattern, flags)) {
            start = std::min<size_t>(start, found.position(found.length(1) > 0));  // its group, if it has one
        }
    }
    if (start == NONE) {
        return;
    }
    std::vector<llama_token> call;
    for (const char byte : recent.substr(start)) {
        call.push_back(alphabet.of_byte(byte));
    }
    compile();
    if (!advance(call)) {  // the token that ended the trigger went on with something else
        recent.clear();
        from_start = false;
    }
}

}  // namespace stagemesh
