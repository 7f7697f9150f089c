#include "wordpiece.h"

#include "llama-model.h"
#include "unicode-data.h"
#include "unicode.h"
#include "wordpiece_classes.h"

#include <algorithm>
#include <utility>

namespace stagemesh {

namespace {

using Tokens = std::vector<llama_token>;

// A GGUF marks the pieces that start a word, where BERT marks those that continue one.
constexpr std::string_view START = "\xE2\x96\x81";

template <size_t N> bool is(const uint32_t (&edges)[N], uint32_t point) {
    return (std::upper_bound(edges, edges + N, point) - edges) % 2;
}

bool is_space(uint32_t point) {
    return unicode_cpt_flags_from_cpt(point).is_whitespace;
}

int combining_class(uint32_t point) {
    const auto found = unicode_combining_class.find(point);
    return found == unicode_combining_class.end() ? 0 : found->second;
}

void decompose(uint32_t point, std::vector<uint32_t> & points) {
    constexpr uint32_t INITIALS = 19, VOWELS = 21, FINALS = 28;
    if (const uint32_t hangul = point - 0xAC00; hangul < INITIALS * VOWELS * FINALS) {
        points.insert(points.end(), { 0x1100 + hangul / FINALS / VOWELS, 0x1161 + hangul / FINALS % VOWELS });
        points.insert(points.end(), hangul % FINALS != 0, 0x11A7 + hangul % FINALS);
    } else if (const auto parts = unicode_decomposition.find(point); parts != unicode_decomposition.end()) {
        decompose(parts->second.first, points);
        points.insert(points.end(), parts->second.second != 0, parts->second.second);
    } else {
        points.push_back(point);
    }
}

std::vector<uint32_t> without_accents(const std::vector<uint32_t> & composed) {
    std::vector<uint32_t> points;
    for (const uint32_t point : composed) {
        decompose(point, points);
    }
    for (auto end = points.begin(); end != points.end();) {
        const auto marks = std::find_if(end, points.end(), combining_class);
        end              = std::find_if_not(marks, points.end(), combining_class);
        std::stable_sort(marks, end, [](uint32_t a, uint32_t b) { return combining_class(a) < combining_class(b); });
    }
    points.erase(std::remove_if(points.begin(), points.end(), [](uint32_t point) { return is(ACCENTS, point); }), points.end());
    return points;
}

// Early converters did not say. One that lowers its text has capitals only in a few marks, such as "<S>".
bool looks_cased(const llama_vocab & vocab) {
    uint32_t capitalized = 0;
    for (uint32_t token = 0; token < vocab.n_tokens(); token++) {
        const auto points = unicode_cpts_from_utf8(vocab.token_get_text(token));
        capitalized += points.size() > 1 && points[0] == 0x2581 && unicode_tolower(points[1]) != points[1];
    }
    return capitalized > vocab.n_tokens() / 100;
}

// Gives `read` the text around each of the added tokens.
template <typename Read> void around(const Spellings & added, std::string_view text, Tokens & tokens, Read read) {
    for (size_t at = 0; at < text.size();) {
        if (const auto match = added.at(text.substr(at)); match.size) {
            read(text.substr(0, at));
            tokens.push_back(match.token);
            text.remove_prefix(std::exchange(at, 0) + match.size);
        } else {
            at++;
        }
    }
    read(text);
}

}  // namespace

WordPiece::WordPiece(const llama_model & model) {
    const llama_vocab & vocab   = model.vocab;
    const auto          setting = [&](const std::string & name, const std::string & usual) {
        const auto found = model.gguf_kv.find("tokenizer.ggml." + name);
        return found == model.gguf_kv.end() ? usual : found->second;
    };
    const std::string lowercase = setting("normalizer.lowercase", looks_cased(vocab) ? "false" : "true");
    lowers        = lowercase == "true";
    strips        = setting("normalizer.strip_accents", lowercase) == "true";
    cleans        = setting("normalizer.clean_text", "true") == "true";
    parts_chinese = setting("normalizer.handle_chinese_chars", "true") == "true";
    longest_word  = std::stoul(setting("max_input_chars_per_word", "100"));
    unknown       = vocab.token_unk();

    for (llama_token token = 0; token < llama_token(vocab.n_tokens()); token++) {
        std::string text   = vocab.token_get_text(token);
        const bool  marked = text.size() > START.size() && text.compare(0, START.size(), START) == 0;
        text.erase(0, marked ? START.size() : 0);
        if (vocab.is_normal(token)) {
            (marked ? starts : continuations).add(text, token);
        } else if (vocab.is_user_defined(token) && token != vocab.token_sep()) {
            (marked ? added_when_normalized : added_as_written).add(marked ? normalized(text) : text, token);
        }
    }
}

std::string WordPiece::normalized(std::string_view text) const {
    std::vector<uint32_t> points;
    for (const uint32_t point : unicode_cpts_from_utf8(std::string(text))) {
        if (parts_chinese && is(CHINESE, point)) {
            points.insert(points.end(), { ' ', point, ' ' });
        } else if (!(cleans && is(UNCLEAN, point))) {
            points.push_back(cleans && is_space(point) ? ' ' : point);
        }
    }
    if (strips) {
        points = without_accents(points);
    }
    std::string result;
    for (const uint32_t point : points) {
        // Only the dotted capital I lowers to two characters.
        result += lowers && point == 0x130 ? "i\xCC\x87" : unicode_cpt_to_utf8(lowers ? unicode_tolower(point) : point);
    }
    return result;
}

void WordPiece::add_word(std::string_view word, size_t characters, Tokens & tokens) const {
    const size_t first = tokens.size();
    while (!word.empty()) {
        const auto piece = (tokens.size() == first ? starts : continuations).at(word);
        if (!piece.size || characters > longest_word) {
            tokens.resize(first);
            tokens.push_back(unknown);
            return;
        }
        tokens.push_back(piece.token);
        word.remove_prefix(piece.size);
    }
}

void WordPiece::add_words(std::string_view view, Tokens & tokens) const {
    const std::string text(view);
    size_t            start = 0, characters = 0;
    for (size_t next = 0; next < text.size();) {
        const size_t   at    = next;
        const uint32_t point = unicode_cpt_from_utf8(text, next);
        if (const bool space = is_space(point); space || is(PUNCTUATION, point)) {
            add_word(view.substr(start, at - start), std::exchange(characters, 0), tokens);
            add_word(view.substr(at, space ? 0 : next - at), 1, tokens);
            start = next;
        } else {
            characters++;
        }
    }
    add_word(view.substr(start), characters, tokens);
}

Tokens WordPiece::tokenize(std::string_view text) const {
    Tokens tokens;
    around(added_as_written, text, tokens, [&](std::string_view part) {
        around(added_when_normalized, normalized(part), tokens, [&](std::string_view words) { add_words(words, tokens); });
    });
    return tokens;
}

}  // namespace stagemesh
