#include "thinking.h"

#include <algorithm>

namespace stagemesh {

static constexpr size_t NONE = std::string::npos, LONGEST_TAG = 128;

static const std::string THOUGHT = "zq0qz", ANSWER = "zq1qz";

// What the template writes between reasoning and an answer in words.
static std::string before_answer(const common_chat_templates * templates) {
    common_chat_templates_inputs inputs;
    inputs.messages.resize(2);
    inputs.messages[0].role              = "user";
    inputs.messages[0].content           = "Hello";
    inputs.messages[1].role              = "assistant";
    inputs.messages[1].reasoning_content = THOUGHT;
    inputs.messages[1].content           = ANSWER;
    inputs.continue_final_message        = COMMON_CHAT_CONTINUATION_CONTENT;
    inputs.add_generation_prompt         = false;
    inputs.reasoning_format              = COMMON_REASONING_FORMAT_DEEPSEEK;

    const std::string text = common_chat_templates_apply(templates, inputs).generation_prompt;
    const size_t      from = text.find(THOUGHT), to = text.find(ANSWER);
    return from < to && to != NONE ? text.substr(from + THOUGHT.size(), to - from - THOUGHT.size()) : "";
}

// The parser is asked, since a tag that it would read as text must not be closed.
json describe_thinking(const llama_vocab * vocab, const common_chat_templates * templates, const common_chat_params & params,
                       const common_chat_parser_params & parser) {
    std::string start = params.thinking_start_tag;
    auto        ends  = params.thinking_end_tags;
    if (ends.empty()) {  // llama.cpp names no tags for Muse's formats
        start = " to=self<|message|>";
        ends  = { "<|eom|>" };
    }
    const auto reasons_after = [&](const std::string & text) {
        try {
            const auto message = common_chat_parse(common_chat_input_tokenize(vocab, text + THOUGHT), true, parser);
            return string_ends_with(message.reasoning_content, THOUGHT);
        } catch (const std::exception &) {
            return false;
        }
    };
    if (!params.supports_thinking) {
        return nullptr;
    }
    // In some formats an answer is several messages, each with a header.
    std::string header;
    for (const auto & each : params.message_delimiters.delimiters) {
        header = header.empty() && each.role == COMMON_CHAT_ROLE_ASSISTANT ? each.delimiter : header;
    }
    const auto starts_after = [&](const std::string & text) {
        return !start.empty() && (reasons_after(text + start) || reasons_after(text + header + start));
    };
    const bool open = reasons_after(""), at_once = open || reasons_after(start);
    const bool repeats = starts_after((open ? "" : at_once ? start : header + start) + "a" + ends[0]);
    if (!at_once && !repeats) {
        return nullptr;
    }
    return { { "start", start }, { "ends", ends }, { "open", open }, { "repeats", repeats },
             { "answer", repeats ? before_answer(templates) : "" } };
}

Budget::Budget(const Alphabet & alphabet, const json & thinking, int tokens) :
    alphabet(alphabet), start(thinking.at("start").get<std::string>()), answer(thinking.at("answer").get<std::string>()),
    ends(thinking.at("ends").get<std::vector<std::string>>()), repeats(thinking.at("repeats")), inside(thinking.at("open")),
    may_start(repeats || !inside), left(tokens) {}

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

void Budget::accept(llama_token token) {
    if (!inside && !may_start) {
        return;
    }
    const std::string & piece = alphabet.pieces.at(token);
    for (const uint8_t byte : piece) {
        lacking = is_continuation(byte) ? std::max(lacking - 1, 0) : byte > 0xF4 ? 0 : (byte >= 0xC2) + (byte >= 0xE0) + (byte >= 0xF0);
    }
    left -= inside && left > 0;
    latest.push_back(token);
    recent += piece;
    follow_tags();
    recent.erase(0, recent.size() - std::min(recent.size(), LONGEST_TAG));
    latest.erase(latest.begin(), latest.end() - std::min(latest.size(), LONGEST_TAG));
}

void Budget::follow_tags() {
    while (inside || may_start) {
        size_t past = NONE;
        if (inside) {
            for (const std::string & end : ends) {
                if (const size_t at = recent.find(end); at != NONE) {
                    past = std::min(past, at + end.size());
                }
            }
        } else {
            if (!repeats) {  // once the answer has begun, the tag is only text
                recent.erase(0, recent.find_first_not_of(" \t\r\n"));
                may_start = string_starts_with(recent, start) || string_starts_with(start, recent);
            }
            if (const size_t at = recent.find(start); may_start && at != NONE) {
                past = at + start.size();
            }
        }
        if (past == NONE) {
            return;
        }
        recent.erase(0, past);
        latest.clear();
        again     = again || inside;
        inside    = !inside;
        may_start = repeats;
    }
}

bool Budget::continues_character(llama_token token) const {
    const std::string & piece = alphabet.pieces[token];
    return !piece.empty() && int(piece.size()) <= lacking && std::all_of(piece.begin(), piece.end(), is_continuation);
}

std::vector<llama_tokens> Budget::closings() const {
    std::vector<std::string> texts = ends;
    if (again && !answer.empty()) {  // or the model could open one empty block after another
        texts.insert(texts.begin(), answer);
    }
    std::vector<llama_tokens> closings;
    for (const std::string & text : texts) {
        llama_tokens tokens = alphabet.spell(text);
        for (llama_token & token : tokens) {
            if (token >= alphabet.size) {  // a stand-in for a byte, of which the model's own token comes first
                token = std::find(alphabet.pieces.begin(), alphabet.pieces.end(), alphabet.pieces[token]) - alphabet.pieces.begin();
            }
        }
        // The model may have begun the tag by itself.
        size_t begun = std::min(latest.size(), tokens.size() - 1);
        while (!std::equal(latest.end() - begun, latest.end(), tokens.begin())) {
            begun--;
        }
        if (*std::max_element(tokens.begin(), tokens.end()) < alphabet.size) {
            closings.emplace_back(tokens.begin() + begun, tokens.end());
        }
    }
    return closings;
}

}  // namespace stagemesh
