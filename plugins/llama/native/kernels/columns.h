// A product's columns: each is one row of activations, to be multiplied by one matrix of weights.
#pragma once

#include "ggml.h"

#include <cstdint>

namespace stagemesh::kernels {

struct Column {
    const char * weights;  // NULL where a token has no expert
    const float * input;
    float * output;
};

inline int64_t count_columns(const ggml_tensor * op) {
    return ggml_nrows(op);
}

// Lists the columns of a MUL_MAT or MUL_MAT_ID, with those of one matrix next to each other.
void list_columns(const ggml_tensor * op, Column * columns);

}  // namespace stagemesh::kernels
