#include "tokenizer.h"

#include "support.h"

#include <random>

extern "C" {
#include "include/tokenizer.h"
}

using namespace stagemesh;

sm_tokenizer::sm_tokenizer(const char * path, const char * chat_template) {
    ggml_backend_dev_t no_gpus[] = { nullptr };  // or asking each for its memory would take a context there
    auto               params    = llama_model_default_params();
    params.devices               = no_gpus;
    params.vocab_only            = true;
    model.reset(llama_model_load_from_file(path, params));
    if (!model) {
        throw std::runtime_error(with_logged_errors("its vocabulary does not load"));
    }
    vocab = llama_model_get_vocab(model.get());
    if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE) {
        throw std::runtime_error("it has no vocabulary");
    }
    try {
        templates = common_chat_templates_init(model.get(), chat_template);
    } catch (const std::exception &) {
        throw std::runtime_error("the chat template is not valid Jinja");
    }
    abilities = common_chat_templates_get_caps(templates.get());
    // A template that refuses this probe's one message may still take a real conversation.
    thinks = guarded([&] { return common_chat_templates_support_enable_thinking(templates.get()); });

    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        if (llama_vocab_get_attr(vocab, token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) {
            controls.push_back(token);
            spellings.add(llama_vocab_get_text(vocab, token), token);
        }
    }
    if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM) {
        word_pieces.emplace(*model);
        // Whatever the file's flags say: early converters wrote none.
        opening = { llama_vocab_bos(vocab) };
        closing = { llama_vocab_sep(vocab) };
    } else {
        opening.assign(llama_vocab_get_add_bos(vocab), llama_vocab_bos(vocab));
        closing.assign(llama_vocab_get_add_eos(vocab), llama_vocab_eos(vocab) == LLAMA_TOKEN_NULL ? llama_vocab_sep(vocab) : llama_vocab_eos(vocab));
    }
    char scheme[8] = "";
    llama_model_meta_val_str(model.get(), "tokenizer.ggml.metaspace.prepend_scheme", scheme, sizeof scheme);
    spaces_only_the_start = scheme == std::string("first");
    // Digits, which no filter of a template changes. llama.cpp's own `is_input` flag is lost in
    // `tojson`, `replace` and a continued message, and is set on the role in "<|" + role + "|>".
    std::random_device random;
    while (mark.size() < 32) {
        mark += std::to_string(random());
    }
}

llama_tokens sm_tokenizer::tokenize_text(const std::string & text, bool framed) const {
    if (!word_pieces) {
        return common_tokenize(vocab, text, framed, false);
    }
    llama_tokens tokens = word_pieces->tokenize(text);
    if (framed) {
        tokens.insert(tokens.begin(), opening.begin(), opening.end());
        tokens.insert(tokens.end(), closing.begin(), closing.end());
    }
    return tokens;
}

std::string sm_tokenizer::disguise(std::string_view text) const {
    std::string disguised;
    for (size_t at = 0; at < text.size();) {
        const bool control = spellings.at(text.substr(at)).size;
        do {
            disguised += text[at++];
        } while (at < text.size() && (text[at] & 0xC0) == 0x80);  // the rest of that character
        if (control) {
            disguised += mark;
        }
    }
    return disguised;
}

// One stretch between control tokens at a time: llama.cpp takes time quadratic in their number.
llama_tokens sm_tokenizer::tokenize_prompt(std::string_view prompt, bool starts, bool ends) const {
    llama_tokens tokens = starts ? opening : llama_tokens();
    const auto   append = [&](const llama_tokens & more, size_t skip = 0) {
        tokens.insert(tokens.end(), more.begin() + std::min(skip, more.size()), more.end());
    };
    for (size_t start = 0, before = 0; start < prompt.size();) {
        size_t end = start, after = 0;
        while (end < prompt.size() && !(after = spellings.at(prompt.substr(end)).size)) {
            end++;
        }
        if (std::string text(prompt.substr(start, end - start)); !word_pieces && text.find(mark) == std::string::npos) {
            // With both its neighbours, which may strip its spaces.
            append(common_tokenize(vocab, std::string(prompt.substr(start - before, before + text.size() + after)), false, true), before ? 1 : 0);
        } else {
            string_replace_all(text, mark, "");
            // A character that no vocabulary has takes the space that only a prompt's start gets.
            const std::string lead = before && spaces_only_the_start ? "\xF4\x8F\xBF\xBF" : "";
            append(tokenize_text(lead + text, false), tokenize_text(lead, false).size());
            append(common_tokenize(vocab, std::string(prompt.substr(end, after)), false, true));
        }
        start  = end + after;
        before = after;
    }
    if (ends) {
        append(closing);
    }
    return tokens;
}

sm_tokenizer * sm_tokenizer_load(const char * path, const char * chat_template) {
    return guarded([&] { return new sm_tokenizer(path, chat_template); });
}

void sm_tokenizer_free(sm_tokenizer * tokenizer) {
    delete tokenizer;
}

// The keys `general.sampling.*`, without that start, and their values as text.
static json sampling_keys(const llama_model * model) {
    const std::string start = "general.sampling.";
    json              keys  = json::object();
    for (int32_t index = 0; index < llama_model_meta_count(model); index++) {
        char key[128], value[128];
        llama_model_meta_key_by_index(model, index, key, sizeof key);
        if (string_starts_with(key, start)) {
            llama_model_meta_val_str_by_index(model, index, value, sizeof value);
            keys[key + start.size()] = value;
        }
    }
    return keys;
}

static json infill_marks(const llama_vocab * vocab) {
    return {
        { "start", llama_vocab_get_add_bos(vocab) ? llama_vocab_bos(vocab) : LLAMA_TOKEN_NULL },
        { "repository", llama_vocab_fim_rep(vocab) },
        { "file", llama_vocab_fim_sep(vocab) },
        { "prefix", llama_vocab_fim_pre(vocab) },
        { "suffix", llama_vocab_fim_suf(vocab) },
        { "middle", llama_vocab_fim_mid(vocab) },
    };
}

const char * sm_tokenizer_facts(const sm_tokenizer * tokenizer) {
    return guarded([&] {
        const int32_t size = llama_vocab_n_tokens(tokenizer->vocab);
        llama_tokens  ends;
        for (llama_token token = 0; token < size; token++) {
            if (llama_vocab_is_eog(tokenizer->vocab, token)) {
                ends.push_back(token);
            }
        }
        return reply_json({
            { "size", size },
            { "ends", ends },
            { "thinks", tokenizer->thinks },
            { "template", common_chat_templates_source(tokenizer->templates.get()) },
            { "bos", llama_vocab_bos(tokenizer->vocab) },
            { "eos", llama_vocab_eos(tokenizer->vocab) },
            { "sampling", sampling_keys(tokenizer->model.get()) },
            { "infill", infill_marks(tokenizer->vocab) },
            { "controls", tokenizer->controls },
            { "knows_tools", tokenizer->abilities.at("supports_tool_calls").get<bool>() },
        });
    });
}

const char * sm_tokenize(const sm_tokenizer * tokenizer, const char * text, size_t size, bool add_special, bool parse_special) {
    return guarded([&] {
        return reply_json(parse_special ? tokenizer->tokenize_prompt({ text, size }, add_special, add_special) :
                                          tokenizer->tokenize_text({ text, size }, add_special));
    });
}

// What a reranker reads. Neither text is read as a control token.
static llama_tokens paired(const sm_tokenizer & tokenizer, const std::string & query, const std::string & document) {
    const llama_vocab * vocab = tokenizer.vocab;
    if (const char * form = llama_model_chat_template(tokenizer.model.get(), "rerank")) {
        std::string prompt;
        for (std::string_view rest = form; !rest.empty();) {
            const std::string_view hole = rest.substr(0, rest.find('}') + 1);
            const std::string *    text = hole == "{query}" ? &query : hole == "{document}" ? &document : nullptr;
            prompt += text ? tokenizer.disguise(*text) : std::string(1, rest[0]);
            rest.remove_prefix(text ? hole.size() : 1);
        }
        return tokenizer.tokenize_prompt(prompt, false, false);
    }
    // RoBERTa has two separators between the texts. BERT has one, at which the token type changes.
    const llama_tokens second(llama_vocab_get_add_sep(vocab) && llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_WPM, llama_vocab_sep(vocab));
    llama_tokens       tokens = tokenizer.opening;
    for (const llama_tokens & part :
         { tokenizer.tokenize_text(query, false), tokenizer.closing, second, tokenizer.tokenize_text(document, false), tokenizer.closing }) {
        tokens.insert(tokens.end(), part.begin(), part.end());
    }
    return tokens;
}

const char * sm_tokenize_inputs(const sm_tokenizer * tokenizer, const char * texts, const char * query) {
    return guarded([&] {
        const json asked  = json::parse(query);
        json       inputs = json::array();
        for (const std::string text : json::parse(texts)) {
            inputs.push_back(asked.is_null() ? tokenizer->tokenize_text(text, true) : paired(*tokenizer, asked, text));
        }
        return reply_json(inputs);
    });
}

const char * sm_piece(const sm_tokenizer * tokenizer, int32_t token, size_t * size) {
    return guarded([&] {
        std::string piece = common_token_to_piece(tokenizer->vocab, token, true);
        *size             = piece.size();
        return reply(std::move(piece));
    });
}
