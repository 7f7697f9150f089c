// A range of a model's layers, with their caches.
#pragma once

typedef struct sm_stage sm_stage;

// See stagemesh.Window. `checkpoint` is -1 for none, and `opening` is JSON or NULL.
typedef struct {
    int          slot, position, n_tokens, n_outputs, checkpoint;
    bool         embed;
    const char * opening;
} sm_window;

// `settings` is JSON: see stagemesh_llama/stage.py.
sm_stage * sm_stage_open(const char * settings);
void       sm_stage_close(sm_stage * stage);

// Computes one frame: forward, and at the last stage sample and verify. `tokens`, `in` and `out`
// have an entry or a row for each token of each window. Returns the outcomes, as a JSON list.
const char * sm_stage_run(sm_stage * stage, const sm_window * windows, int n_windows, const int * tokens,
                          const float * in, float * out);

// The logits after the last frame's token number `index`, which must have been an output.
const float * sm_stage_logits(sm_stage * stage, int index);

// JSON: how many graphs were reused, and the bytes of weights and cache in each kind of memory.
const char * sm_stage_report(sm_stage * stage);
