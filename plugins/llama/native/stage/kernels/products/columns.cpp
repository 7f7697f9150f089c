#include "columns.h"

#include <algorithm>
#include <utility>

namespace stagemesh::kernels {

// Calls `visit(matrix, column)` for each, in the order of the result's rows.
template <typename Visit> static void each_column(const ggml_tensor * op, Visit visit) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const ggml_tensor * ids = op->op == GGML_OP_MUL_MAT_ID ? op->src[2] : nullptr;
    int32_t output = 0;
    for (int32_t i3 = 0, slice = 0; i3 < op->ne[3]; i3++) {
        for (int32_t i2 = 0; i2 < op->ne[2]; i2++, slice++) {
            int32_t matrix = i3 * weights->ne[3] / op->ne[3] * weights->ne[2] + i2 * weights->ne[2] / op->ne[2];
            for (int32_t i1 = 0, inputs = input->ne[1]; i1 < op->ne[1]; i1++) {
                if (ids) {
                    matrix = *(const int32_t *) ((const char *) ids->data + i1 * ids->nb[0] + i2 * ids->nb[1]);
                    GGML_ASSERT(matrix < weights->ne[2]);
                }
                visit(std::max(matrix, -1), Column{ slice * inputs + i1 % inputs, output++ });
            }
        }
    }
}

size_t Columns::bytes(const ggml_tensor * op) {
    return ggml_nrows(op) * (sizeof(Column) + sizeof(Pass)) + (count_matrices(op->src[0]) + 1) * sizeof(int32_t);
}

Columns::Columns(const ggml_tensor * op, int widest, char * memory) :
    columns((Column *) memory), passes((Pass *) (columns + ggml_nrows(op))) {
    const int32_t matrices = count_matrices(op->src[0]);
    int32_t * places = (int32_t *) (passes + ggml_nrows(op)) + 1;  // first, each matrix's count of columns
    std::fill(places - 1, places + matrices, 0);
    each_column(op, [&](int32_t matrix, Column) { places[matrix]++; });
    for (int32_t matrix = -1, first = 0; matrix < matrices; matrix++) {
        for (int32_t left = std::exchange(places[matrix], first); left > 0;) {
            const int32_t width = left / ((left + widest - 1) / widest);
            passes[pass_count++] = { matrix, first, width };
            first += width;
            left -= width;
        }
    }
    each_column(op, [&](int32_t matrix, Column column) { columns[places[matrix]++] = column; });
}

}  // namespace stagemesh::kernels
