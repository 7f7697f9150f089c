// A range of a model's layers, with their caches.
#pragma once

#include <stddef.h>

typedef struct sm_stage sm_stage;

// See stagemesh.StageOutput. It lasts until the stage's next frame.
typedef struct {
    const char * outcomes;  // JSON: a list of them, and one of the seconds that each node computed
    const char * activations;
    size_t       activation_bytes;
} sm_output;

// `settings` is JSON: see stagemesh_llama/stage/native.py.
sm_stage * sm_stage_open(const char * settings);
void       sm_stage_close(sm_stage * stage);

// JSON: the most bytes that such a stage would take of each GPU, by name, and of RAM, whose name is
// empty. None is allocated. The paths of its weights must be empty, and no other stage may be running.
const char * sm_stage_measure(const char * settings);

// Computes one frame: forward, and at the last stage sample and verify. `windows` is a msgpack list
// of stagemesh.Window, and `activations` has a row for each of their tokens. The first stage
// takes rows only for a tile of an image. It fails if a file of its weights has been written to.
const sm_output * sm_stage_run(sm_stage * stage, const char * windows, size_t window_bytes, const char * activations,
                               size_t activation_bytes);

// Has `tell` called about once a second while a frame waits for a disk that delivers, here or at another node of the stage.
void sm_stage_on_progress(sm_stage * stage, void (*tell)(void *), void * given);

// For a node that shares a stage and does not lead it. The first waits until the leader has sent
// something, and is false if the socket can be read sooner. The second computes the leader's next pass.
bool sm_stage_await_leader(sm_stage * stage, int socket);
bool sm_stage_follow(sm_stage * stage);

// After a call has failed, the kind of reply that says so. A silent node's rank is added to the last.
enum { SM_FAILED = 1, SM_LOST = 3, SM_SILENT = 4 };
int sm_stage_failure(sm_stage * stage);

// Answers the frames and moves that arrive on a socket, until it ends. See stagemesh_llama/channel.py.
// With an `alarm`, which is otherwise -1, it follows its leader meanwhile, and says there why it has stopped.
void sm_stage_serve(sm_stage * stage, int socket, int alarm);

// The logits after the last frame's token number `index`, which must have been an output.
const float * sm_stage_logits(sm_stage * stage, int index);

// JSON: how often graphs were reused and files looked at, and the bytes of weights and cache in each kind of memory.
const char * sm_stage_report(sm_stage * stage);
