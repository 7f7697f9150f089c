// CPU kernels for windows: a few tokens at little more than the cost of one.
//
// An output's bits depend only on its own weight row and activations, or on its own query and the
// cells it sees: never on the window's width, the thread count or the rest of the batch.
#pragma once

#include "ggml.h"

namespace stagemesh::kernels {

// Makes the CPU backend, which must be loaded, try these kernels before its own. Affects the process.
// STAGEMESH_ISA caps the instruction set that they use.
void install(bool on);

// Whether the op is a product that would read its weights from `Panels`, which would be about as large.
bool reads_panels(const ggml_tensor * op);

// The tensor whose panels those are: these weights, or the one that they are some whole panels of.
const ggml_tensor * holder_of_panels(const ggml_tensor * weights);

// Whether the op is a product that first rounds its activations, as sharing/rounding.h does.
bool rounds(const ggml_tensor * op);

// Has a product skip the rounding of activations that the one before it has rounded. For a finished graph on the CPU.
void reuse_activations(ggml_cgraph * graph);

// Brings some of the packed weights that this thread will start a product with into its caches: the next
// `bytes` after the first `from`. It says how many there were.
size_t prefetch(const ggml_tensor * op, int thread, int threads, size_t from, size_t bytes);

// Whether they are on, and this CPU can run them.
bool available();

// Whether they are on, and one takes this op.
bool computes(const ggml_tensor * op);

}  // namespace stagemesh::kernels
