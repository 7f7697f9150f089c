// A product's columns: each is one row of activations, to be multiplied by one matrix of weights.
#pragma once

#include "ggml.h"

#include <cstdint>

namespace stagemesh::kernels {

struct Column {
    int32_t input;   // the row of the activations, counted through all their dimensions
    int32_t output;  // the same of the result
};

// Columns that are multiplied by one reading of a matrix.
struct Pass {
    int32_t matrix;  // counted like the rows; negative where tokens have no expert
    int32_t first, width;
};

// Those of a MUL_MAT or MUL_MAT_ID, grouped by matrix. They live in `memory`, which has `bytes`.
class Columns {
  public:
    Columns(const ggml_tensor * op, int widest, char * memory);

    static size_t bytes(const ggml_tensor * op);

    Column * columns;
    Pass * passes;
    int32_t pass_count = 0;
};

inline char * row_of(const ggml_tensor * tensor, int32_t row) {
    const uint32_t rows = tensor->ne[1], slices = tensor->ne[2], slice = row / rows;
    return (char *) tensor->data + row % rows * tensor->nb[1] + slice % slices * tensor->nb[2] +
           slice / slices * tensor->nb[3];
}

inline int64_t count_matrices(const ggml_tensor * weights) {
    return weights->ne[2] * weights->ne[3];
}

inline const char * matrix_of(const ggml_tensor * weights, int32_t matrix) {
    return (const char *) weights->data + matrix % weights->ne[2] * weights->nb[2] +
           matrix / weights->ne[2] * weights->nb[3];
}

}  // namespace stagemesh::kernels
