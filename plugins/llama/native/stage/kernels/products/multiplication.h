// One MUL_MAT or MUL_MAT_ID on the window kernels.
#pragma once

#include "columns.h"
#include "ggml-cpu-kernels.h"
#include "product.h"

namespace stagemesh::kernels {

// For the instruction set in use. NULL if there is no format for these weights.
const Product * product_of(const ggml_tensor * weights);

// Among an op's parameters: whether the work area still has its activations, from the product before it.
constexpr int stored_already = GGML_MAX_OP_PARAMS / sizeof(int32_t) - 1;

size_t multiplication_work_size(const Product & product, const ggml_tensor * op, int threads);

// `packed` has the panels of all the op's matrices. If it is NULL, they are packed as they are read.
void multiply(const Product & product, const char * packed, ggml_tensor * op, const ggml_cpu_team & team);

inline int64_t count_panels(const ggml_tensor * weights) {
    return (weights->ne[1] + panel_rows - 1) / panel_rows;
}

inline size_t panel_bytes(const ggml_tensor * weights) {
    return panel_rows * ggml_row_size(weights->type, weights->ne[0]);
}

}  // namespace stagemesh::kernels
