#include "columns.h"

#include <algorithm>
#include <tuple>

namespace stagemesh::kernels {

static char * row(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    return (char *) tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

static const char * expert(const ggml_tensor * op, int64_t choice, int64_t token) {
    const ggml_tensor * ids = op->src[2];
    const int32_t id = *(const int32_t *) (row(ids, token, 0, 0) + choice * ids->nb[0]);
    return id < 0 ? nullptr : row(op->src[0], 0, id, 0);
}

void list_columns(const ggml_tensor * op, Column * columns) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const bool routed = op->op == GGML_OP_MUL_MAT_ID;
    Column * end = columns;
    for (int64_t i3 = 0; i3 < op->ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < op->ne[2]; i2++) {
            const char * shared = row(weights, 0, i2 * weights->ne[2] / op->ne[2], i3 * weights->ne[3] / op->ne[3]);
            for (int64_t i1 = 0; i1 < op->ne[1]; i1++) {
                *end++ = {
                    routed ? expert(op, i1, i2) : shared,
                    (const float *) row(input, i1 % input->ne[1], i2, i3),
                    (float *) row(op, i1, i2, i3),
                };
            }
        }
    }
    if (routed) {
        std::sort(columns, end, [](const Column & a, const Column & b) {
            return std::tie(a.weights, a.output) < std::tie(b.weights, b.output);
        });
    }
}

}  // namespace stagemesh::kernels
