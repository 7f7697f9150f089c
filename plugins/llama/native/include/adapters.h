// LoRA adapters.
#pragma once

// For tests: llama.cpp's logits after the last token, when it loads the model and its adapters its own way.
// Takes {model, adapters: [[path, scale], ...], tokens: [token, ...]} as JSON.
const char * sm_upstream_logits(const char * request);
