// A conversation to a prompt and a grammar, and the answer back to text, reasoning and tool calls.
#include "chat-peg-parser.h"
#include "grammar/format.h"
#include "sampling.h"
#include "support.h"
#include "grammar/thinking.h"
#include "tokenizer.h"

#include <optional>

extern "C" {
#include "include/tokenizer.h"
}

using stagemesh::guarded;
using stagemesh::reply_json;
using Json = stagemesh::json;

struct sm_chat {
    const llama_vocab *       vocab;
    llama_tokens              tokens;
    Json                      prompt;
    common_chat_parser_params parser;
    common_chat_input         answer;
    common_chat_msg           reported;

    std::optional<common_chat_parser_params> calls;  // if the answer may be calls that `parser` cannot read
    bool offered = false;                            // `calls` passes over reasoning, which `parser` reads
};

// llama.cpp compiles every schema that it is given, so it gets none of the user's.
static const std::string ANY_ANSWER = R"({"description": "stagemesh holds the answer to its schema"})";

static common_chat_msg message_from(const Json & given) {
    common_chat_msg message;
    message.role              = given.at("role");
    message.content           = given.at("content");
    message.reasoning_content = given.at("reasoning");
    message.tool_name         = given.at("name");
    message.tool_call_id      = given.at("tool_call_id");
    for (const auto & call : given.at("tool_calls")) {
        message.tool_calls.push_back({ call.at("name"), call.at("arguments"), call.at("id") });
    }
    return message;
}

// With llama-server's defaults, so that a model sees the same prompt here as there.
static common_chat_templates_inputs inputs_from(const sm_tokenizer & tokenizer, const Json & chat) {
    common_chat_templates_inputs inputs;
    for (const auto & message : chat.at("messages")) {
        inputs.messages.push_back(message_from(message));
    }
    // The parser is made from the tools' outlines, and the template's variable holds the true ones.
    Json tools = Json::array();
    for (const auto & tool : chat.at("tools")) {
        const Json outline = chat.value(Json::json_pointer("/outlines/" + std::to_string(tools.size())), Json::object());
        inputs.tools.push_back({ tool.at("name"), "", outline.dump() });
        const Json function = { { "name", tool.at("name") }, { "description", tool.at("description") }, { "parameters", tool.at("parameters") } };
        tools.push_back({ { "type", "function" }, { "function", function } });
    }
    if (!tools.empty()) {
        inputs.chat_template_kwargs["tools"] = tools.dump();
    }
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(chat.at("tool_choice"));
    inputs.parallel_tool_calls =
        chat.at("parallel_tool_calls") && tokenizer.abilities.at("supports_parallel_tool_calls").get<bool>();
    if (!chat.at("schema").is_null()) {
        inputs.json_schema = ANY_ANSWER;
    }
    if (inputs.messages.back().role == "assistant" && inputs.messages.back().tool_calls.empty()) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        inputs.add_generation_prompt  = false;
    }

    Json kwargs             = chat.at("template_kwargs");
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    inputs.enable_thinking  = kwargs.value("enable_thinking", tokenizer.thinks);
    if (kwargs.value("reasoning_effort", Json()) == "none") {
        inputs.enable_thinking = false;
        const auto levels      = tokenizer.abilities.at("reasoning_effort_levels").get<std::vector<std::string>>();
        if (std::find(levels.begin(), levels.end(), "none") == levels.end()) {
            kwargs.erase("reasoning_effort");
        }
    }
    inputs.chat_template_kwargs["preserve_reasoning"] = "true";
    for (const auto & [name, value] : kwargs.items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

// Gives a template that has no form of its own for what is asked this one.
static void impose(common_chat_params & params, const std::string & continued,
                   const std::function<common_peg_parser(common_chat_peg_builder &)> & form) {
    std::string opening = params.generation_prompt;
    string_remove_suffix(opening, continued);
    params.format       = COMMON_CHAT_FORMAT_PEG_NATIVE;
    params.parser       = build_chat_peg_parser([&](common_chat_peg_builder & p) { return p.literal(opening) + form(p); });
    params.grammar      = "imposed";
    params.grammar_lazy = false;
}

// [{"name": ..., "arguments": {...}}, ...]
static common_peg_parser imposed_calls(common_chat_peg_builder & p, const common_chat_templates_inputs & inputs, bool parallel) {
    return p.standard_json_tools("", "", common_chat_tools_to_json_oaicompat(inputs.tools), parallel, true, "name", "arguments", true);
}

// The answer is free, unless it begins as those calls do, after any reasoning.
static void offer_calls(common_chat_params & params, const common_chat_templates_inputs & inputs, bool parallel, const Json & thinking) {
    const std::string end = thinking.is_null() ? "" : thinking.at("ends").at(0).get<std::string>();
    impose(params, inputs.add_generation_prompt ? "" : inputs.messages.back().content, [&](common_chat_peg_builder & p) {
        auto reasoning = p.eps();
        if (!end.empty()) {
            reasoning = p.until(end) + p.literal(end);
            if (!thinking.at("open")) {
                reasoning = p.optional(p.space() + p.literal(thinking.at("start").get<std::string>()) + reasoning);
            }
        }
        return reasoning + imposed_calls(p, inputs, parallel);
    });
    const std::string after = end.empty() ? "^" : "(?:^|" + regex_escape(end) + ")";
    const std::string begun = R"re(\s*(\[\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"))re";
    params.grammar_lazy     = true;
    params.grammar_triggers = { { COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN, after + begun } };
}

static common_chat_params apply_template(const sm_tokenizer & tokenizer, const common_chat_templates_inputs & inputs, bool parallel) {
    auto              params    = common_chat_templates_apply(tokenizer.templates.get(), inputs);
    const std::string continued = inputs.add_generation_prompt ? "" : inputs.messages.back().content;
    if (inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED &&
        (params.grammar.empty() || !tokenizer.abilities.at("supports_tool_calls").get<bool>())) {
        impose(params, continued, [&](common_chat_peg_builder & p) { return imposed_calls(p, inputs, parallel); });
    }
    if (!inputs.json_schema.empty() && !stagemesh::holds_an_answer(params.parser)) {
        impose(params, continued, [&](common_chat_peg_builder & p) {
            return p.content(p.schema(p.json(), "response-format", common_json::object()));
        });
    }
    return params;
}

static common_chat_parser_params parser_of(const sm_tokenizer & tokenizer, common_chat_params & params) {
    common_chat_parser_params parser;
    parser.format            = params.format;
    parser.parser            = std::move(params.parser);
    parser.generation_prompt = common_chat_input_tokenize(tokenizer.vocab, params.generation_prompt);
    return parser;
}

// See Constraint in stagemesh_llama/grammar/constraint.py.
static Json constraint_of(const sm_tokenizer & tokenizer, const common_chat_params & params, const common_chat_input & opening) {
    Json constraint = Json::object();
    for (const auto & trigger : params.grammar_lazy ? params.grammar_triggers : std::vector<common_grammar_trigger>()) {
        constraint[trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN ? "patterns" : "words"].push_back(trigger.value);
    }
    const bool tokenized = !opening.tokens.empty() && opening.tokens[0] != LLAMA_TOKEN_NULL;
    for (size_t at = 0; at < opening.size(); at++) {
        if (!tokenized || opening.tokens[at] != LLAMA_TOKEN_NULL) {
            constraint["opening"].push_back(tokenized ? opening.tokens[at] : tokenizer.alphabet().of_byte(opening.text[at]));
        }
    }
    return constraint;
}

static bool answers_in_plain_text(const common_chat_params & params, const sm_chat & chat) {
    if (!params.grammar.empty() || params.supports_thinking) {
        return false;
    }
    const std::string sample = " a\n";
    try {
        return common_chat_parse(common_chat_input(sample), true, chat.parser).content == chat.reported.content + sample;
    } catch (const std::exception &) {
        return false;
    }
}

// The mark, and then four digits, stand where the image of that number goes. It is given as -1 - number.
static llama_tokens tokenize_around_images(const sm_tokenizer & tokenizer, std::string_view prompt, const std::string & mark) {
    llama_tokens tokens;
    while (true) {
        const size_t at   = mark.empty() ? std::string::npos : prompt.find(mark);
        const bool   last = at == std::string::npos;
        const auto   text = tokenizer.tokenize_prompt(prompt.substr(0, at), tokens.empty(), last);
        tokens.insert(tokens.end(), text.begin(), text.end());
        if (last) {
            return tokens;
        }
        tokens.push_back(-1 - std::stoi(std::string(prompt.substr(at + mark.size(), 4))));
        prompt.remove_prefix(at + mark.size() + 4);
    }
}

static sm_chat * open_chat(const sm_tokenizer & tokenizer, const std::string & text) {
    Json       given    = Json::parse(text);
    const bool parallel = given.at("parallel_tool_calls");
    auto       inputs   = inputs_from(tokenizer, given);
    auto       params   = apply_template(tokenizer, inputs, parallel);

    // The grammar and the parser need the true text, so a disguised one only gives the prompt.
    if (const std::string disguised = tokenizer.disguise(text); disguised.size() != text.size()) {
        given         = Json::parse(disguised);
        params.prompt = common_chat_templates_apply(tokenizer.templates.get(), inputs_from(tokenizer, given)).prompt;
    }
    if (!inputs.json_schema.empty()) {
        params.prompt = common_chat_prompt(params.prompt.str());
        if (const size_t at = params.prompt.parts.at(0).text.find(ANY_ANSWER); at != std::string::npos) {
            params.prompt.parts[0].text.replace(at, ANY_ANSWER.size(), given.at("schema_text").get<std::string>());
        }
    }

    auto chat    = std::make_unique<sm_chat>();
    chat->vocab  = tokenizer.vocab;
    chat->tokens = tokenize_around_images(tokenizer, params.prompt.str(), given.at("image_mark"));
    Json formats = Json::array();
    if (!params.grammar.empty()) {
        const bool scans = params.grammar.find("\ntrigger ::=") != std::string::npos;  // for a call, by itself
        formats.push_back(stagemesh::describe_format(params.parser, params.grammar_lazy || scans));
    }
    chat->parser = parser_of(tokenizer, params);

    const Json thinking = stagemesh::describe_thinking(tokenizer.vocab, tokenizer.templates.get(), params, chat->parser);
    const bool may_call = !inputs.tools.empty() && inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_AUTO;
    if (may_call && !inputs.json_schema.empty()) {
        inputs.json_schema.clear();
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_REQUIRED;
        auto calling       = apply_template(tokenizer, inputs, parallel);
        stagemesh::drop_content(calling.parser);  // or JSON that misses the schema could pass as such
        formats.push_back(stagemesh::describe_format(calling.parser, false));
        chat->calls = parser_of(tokenizer, calling);
    } else if (may_call && given.at("imposed_calls")) {
        offer_calls(params, inputs, parallel, thinking);
        formats       = Json::array({ stagemesh::describe_format(params.parser, true) });
        chat->calls   = parser_of(tokenizer, params);
        chat->offered = true;
    }
    if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE) {
        chat->reported = common_chat_parse({}, true, chat->parser);
    }

    Json constraint        = formats.empty() ? Json::object() : constraint_of(tokenizer, params, chat->parser.generation_prompt);
    constraint["thinking"] = thinking;

    common_params_sampling sampling;
    common_sampling_add_preserved_tokens(sampling, tokenizer.vocab, params.preserved_tokens);
    chat->prompt = {
        { "formats", formats },
        { "constraint", constraint },
        { "stops", params.additional_stops },
        { "preserved", sampling.preserved_tokens },
        { "plain", !chat->calls && answers_in_plain_text(params, *chat) },
    };
    return chat.release();
}

// What `parsed` adds to `reported`, which then holds it too. Nothing can be taken back.
static std::string advance(std::string & reported, const std::string & parsed) {
    if (parsed.size() <= reported.size() || !string_starts_with(parsed, reported)) {
        return "";
    }
    const std::string more = parsed.substr(reported.size());
    reported += more;
    return more;
}

// JSON and a call can begin alike, so the answer is read as calls for as long as it could be some.
static const common_chat_parser_params & parser_for(const sm_chat & chat, bool final) {
    if (!chat.calls || !chat.reported.tool_calls.empty()) {
        return chat.calls ? *chat.calls : chat.parser;
    }
    common_chat_input whole = chat.answer;
    whole.prepend(chat.calls->generation_prompt);
    common_peg_parse_context context(whole.text, whole.tokens, COMMON_PEG_PARSE_FLAG_LENIENT);
    const bool possible = !chat.calls->parser.parse(context).fail();
    return possible && (!final || !common_chat_parse(chat.answer, true, *chat.calls).tool_calls.empty()) ? *chat.calls : chat.parser;
}

static common_chat_msg parse_answer(const sm_chat & chat, bool final) {
    try {
        const auto & parser  = parser_for(chat, final);
        auto         message = common_chat_parse(chat.answer, !final, parser);
        if (chat.offered && &parser != &chat.parser) {
            message.reasoning_content = common_chat_parse(chat.answer, true, chat.parser).reasoning_content;
        }
        return message;
    } catch (const std::exception &) {
        if (!final) {
            return {};
        }
    }
    // The model has left its own format. Unless it made a call, what it wrote is still its answer.
    common_chat_msg message = parse_answer(chat, false);
    if (message.tool_calls.empty()) {
        const size_t start = chat.answer.text.find(chat.reported.content);
        message.content    = chat.answer.text.substr(start == std::string::npos ? 0 : start);
    }
    return message;
}

static Json read_more(sm_chat & chat, const Json & pieces, bool final) {
    for (const auto & piece : pieces) {
        const llama_token token = piece.at(0);
        const std::string text  = piece.at(1);
        // A token that a stop string has cut short is only text.
        chat.answer.append(text, text == common_token_to_piece(chat.vocab, token, true) ? token : LLAMA_TOKEN_NULL);
    }
    const common_chat_msg parsed = parse_answer(chat, final);

    Json calls = Json::array();
    for (size_t index = 0; index < parsed.tool_calls.size(); index++) {
        const auto & call  = parsed.tool_calls[index];
        const bool   fresh = index == chat.reported.tool_calls.size();
        if (fresh) {
            if (call.name.empty() || (call.arguments.empty() && !final && index + 1 == parsed.tool_calls.size())) {
                break;  // its name may still grow
            }
            chat.reported.tool_calls.emplace_back();
        }
        const std::string more = advance(chat.reported.tool_calls[index].arguments, call.arguments);
        if (fresh) {
            calls.push_back({ { "index", index }, { "arguments", more }, { "id", call.id }, { "name", call.name } });
        } else if (!more.empty()) {
            calls.push_back({ { "index", index }, { "arguments", more } });
        }
    }
    return {
        { "text", advance(chat.reported.content, parsed.content) },
        { "reasoning", advance(chat.reported.reasoning_content, parsed.reasoning_content) },
        { "calls", calls },
    };
}

sm_chat * sm_chat_open(const sm_tokenizer * tokenizer, const char * chat) {
    return guarded([&] { return open_chat(*tokenizer, chat); });
}

const char * sm_chat_text(const sm_tokenizer * tokenizer, const char * chat) {
    return guarded([&] {
        auto inputs        = inputs_from(*tokenizer, Json::parse(chat));
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_NONE;
        inputs.json_schema.clear();
        return reply_json(common_chat_templates_apply(tokenizer->templates.get(), inputs).prompt.str());
    });
}

const char * sm_chat_tokens(const sm_chat * chat) {
    return guarded([&] { return reply_json(chat->tokens); });
}

void sm_chat_free(sm_chat * chat) {
    delete chat;
}

const char * sm_chat_prompt(const sm_chat * chat) {
    return guarded([&] { return reply_json(chat->prompt); });
}

const char * sm_chat_read(sm_chat * chat, const char * pieces, bool final) {
    return guarded([&] { return reply_json(read_more(*chat, Json::parse(pieces), final)); });
}
