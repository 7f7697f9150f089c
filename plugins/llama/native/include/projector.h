// Pixels to the rows that a model reads in place of tokens' embeddings. llama.cpp's mtmd does the work.
#pragma once

#include <stddef.h>

typedef struct sm_projector sm_projector;

// `header` is the model's. An empty `gpu` means the CPU. It refuses what windows cannot carry.
sm_projector * sm_projector_open(const char * path, const char * header, const char * gpu, int threads);
void           sm_projector_close(sm_projector * projector);

// JSON: see stagemesh.ProjectorNeeds.
const char * sm_projector_needs(const sm_projector * projector);

// Scales and cuts an image of three bytes a pixel, and keeps it. JSON: its token ids and stagemesh.Tile, in order.
// With NULL for the pixels it gives the same, at almost no cost, and nothing can be encoded.
const char * sm_projector_lay_out(sm_projector * projector, const char * pixels, uint32_t width, uint32_t height);

// Lets that image go, and gives free memory back to the system.
void sm_projector_forget(sm_projector * projector);

// The rows of one of that image's tiles, which are `*size` bytes. They last until the next call.
const char * sm_projector_encode(sm_projector * projector, size_t tile, size_t * size);

// As `sm_stage_measure`, for a projector on this GPU.
const char * sm_projector_measure(const char * path, const char * gpu);
