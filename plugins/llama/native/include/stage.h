// A range of a model's layers, with their caches.
#pragma once

#include <stddef.h>

typedef struct sm_stage sm_stage;

// See stagemesh.StageOutput. It lasts until the stage's next frame.
typedef struct {
    const char * outcomes;  // a JSON list
    const char * activations;
    size_t       activation_bytes;
} sm_output;

// `settings` is JSON: see stagemesh_llama/stage/native.py.
sm_stage * sm_stage_open(const char * settings);
void       sm_stage_close(sm_stage * stage);

// Computes one frame: forward, and at the last stage sample and verify. `windows` is a msgpack list
// of stagemesh.Window, and `activations` has a row for each of their tokens. The first stage
// takes rows only for a tile of an image. It fails if a file of its weights has been written to.
const sm_output * sm_stage_run(sm_stage * stage, const char * windows, size_t window_bytes, const char * activations,
                               size_t activation_bytes);

// Answers the frames that arrive on a socket, until it ends. See stagemesh_llama/channel.py.
void sm_stage_serve(sm_stage * stage, int socket);

// The logits after the last frame's token number `index`, which must have been an output.
const float * sm_stage_logits(sm_stage * stage, int index);

// JSON: how often graphs were reused and files looked at, and the bytes of weights and cache in each kind of memory.
const char * sm_stage_report(sm_stage * stage);
