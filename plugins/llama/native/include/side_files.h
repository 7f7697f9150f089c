// Side files that draft from a model's hidden states.
#pragma once

// "mtp", "eagle3", "dflash" or "dspark" for a side file's header, and "" for a whole model's.
const char * sm_attached_kind(const char * header_path);

// For tests: what llama.cpp drafts when it runs both files its own way, with no stage.
// Takes {model, attached, tokens: N, texts: [[token, ...], ...]} as JSON, and gives a draft for each text.
const char * sm_upstream_drafts(const char * request);
