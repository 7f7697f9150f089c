// Text to tokens, chat templates, and the parsers of answers. None of it needs weights.
#pragma once

typedef struct sm_tokenizer sm_tokenizer;
typedef struct sm_chat sm_chat;

// An empty template means the model's own. One thread may use a tokenizer at a time.
sm_tokenizer * sm_tokenizer_load(const char * path, const char * chat_template);
void sm_tokenizer_free(sm_tokenizer * tokenizer);

// JSON: see Facts in stagemesh_llama/text/native.py.
const char * sm_tokenizer_facts(const sm_tokenizer * tokenizer);

// JSON: the token ids.
const char * sm_tokenize(const sm_tokenizer * tokenizer, const char * text, size_t size, bool add_special, bool parse_special);

// JSON: the token ids of each text in a JSON list, as an encoder reads them. With a `query`, which is
// JSON too and else null, those of the pair that a reranker reads.
const char * sm_tokenize_inputs(const sm_tokenizer * tokenizer, const char * texts, const char * query);

// The token's bytes, of which there are `*size`.
const char * sm_piece(const sm_tokenizer * tokenizer, int32_t token, size_t * size);

// Takes a `Chat` as JSON, with its tools' `outlines`, its `schema_text` and its `image_mark`.
// The tokenizer must outlive the result.
sm_chat * sm_chat_open(const sm_tokenizer * tokenizer, const char * chat);
void sm_chat_free(sm_chat * chat);

// JSON: the text that the template makes of a `Chat`.
const char * sm_chat_text(const sm_tokenizer * tokenizer, const char * chat);

// JSON: the prompt's token ids.
const char * sm_chat_tokens(const sm_chat * chat);

// JSON: see _Opened in stagemesh_llama/text/native.py.
const char * sm_chat_prompt(const sm_chat * chat);

// Takes more of the answer as JSON, [[token, text], ...], and parses all of it again.
// JSON: what is new, as {text, reasoning, calls: [{index, arguments, id, name}]}.
const char * sm_chat_read(sm_chat * chat, const char * pieces, bool final);
