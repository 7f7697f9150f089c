// A conversation to a prompt and a grammar, and the answer back to text, reasoning and tool calls.
#include "chat-peg-parser.h"
#include "constraint.h"
#include "json-schema-to-grammar.h"
#include "sampling.h"
#include "support.h"
#include "tokenizer.h"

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
};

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
    for (const auto & tool : chat.at("tools")) {
        inputs.tools.push_back({ tool.at("name"), tool.at("description"), tool.at("parameters").dump() });
    }
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(chat.at("tool_choice"));
    inputs.parallel_tool_calls =
        chat.at("parallel_tool_calls") && tokenizer.abilities.at("supports_parallel_tool_calls").get<bool>();
    if (!chat.at("schema").is_null()) {
        inputs.json_schema = chat.at("schema").dump();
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

// For a template with no form of its own for calls: [{"name": ..., "arguments": {...}}, ...]
static void force_json_calls(common_chat_params & params, const std::vector<common_chat_tool> & tools, bool parallel) {
    params.format = COMMON_CHAT_FORMAT_PEG_NATIVE;
    params.parser = build_chat_peg_parser([&](common_chat_peg_builder & p) {
        return p.standard_json_tools("", "", common_chat_tools_to_json_oaicompat(tools), parallel, true, "name",
                                     "arguments", true);
    });
    params.grammar =
        build_grammar([&](const common_grammar_builder & builder) { params.parser.build_grammar(builder, false); });
    params.grammar_lazy = false;
    params.grammar_triggers.clear();
    params.generation_prompt.clear();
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

static sm_chat * open_chat(const sm_tokenizer & tokenizer, const std::string & text) {
    const Json given  = Json::parse(text);
    const auto inputs = inputs_from(tokenizer, given);
    auto       params = common_chat_templates_apply(tokenizer.templates.get(), inputs);

    // The grammar and the parser need the true text, so a disguised one only gives the prompt.
    if (const std::string disguised = tokenizer.disguise(text); disguised.size() != text.size()) {
        const auto safe = inputs_from(tokenizer, Json::parse(disguised));
        params.prompt   = common_chat_templates_apply(tokenizer.templates.get(), safe).prompt;
    }
    if (inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED &&
        (params.grammar.empty() || !tokenizer.abilities.at("supports_tool_calls").get<bool>())) {
        force_json_calls(params, inputs.tools, given.at("parallel_tool_calls"));
    }
    if (!inputs.json_schema.empty() && params.grammar.empty()) {
        throw std::runtime_error("this model's chat template cannot hold an answer to a schema");
    }

    // What the last stage could not compile must fail here, before the answer starts.
    const std::string      constraint = stagemesh::write_constraint(params);
    common_params_sampling sampling;
    if (!constraint.empty()) {
        stagemesh::apply_constraint(constraint, tokenizer.vocab, sampling);
        common_sampler_free(common_sampler_init(tokenizer.model.get(), sampling));
    }
    common_sampling_add_preserved_tokens(sampling, tokenizer.vocab, params.preserved_tokens);

    auto chat                      = std::make_unique<sm_chat>();
    chat->vocab                    = tokenizer.vocab;
    chat->parser.format            = params.format;
    chat->parser.parser            = std::move(params.parser);
    chat->parser.generation_prompt = common_chat_input_tokenize(tokenizer.vocab, params.generation_prompt);
    if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE) {
        chat->reported = common_chat_parse({}, true, chat->parser);
    }
    chat->tokens = tokenizer.tokenize_prompt(params.prompt.str(), true);
    chat->prompt = {
        { "constraint", constraint },
        { "stops", params.additional_stops },
        { "preserved", sampling.preserved_tokens },
        { "plain", answers_in_plain_text(params, *chat) },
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

static common_chat_msg parse_answer(const sm_chat & chat, bool final) {
    try {
        return common_chat_parse(chat.answer, !final, chat.parser);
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
