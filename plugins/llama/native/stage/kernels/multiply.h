// The small product of floats that attention spends its time in.
#pragma once

#include "lanes.h"

namespace stagemesh::kernels {
namespace {

constexpr int group_rows = 6;  // in registers at once

struct Matrix {
    float * data;
    size_t stride;

    Matrix from(int column) const { return { data + column, stride }; }
};

// c += a b, for `rows` rows and `vectors` vectors of c, summed in order. With `fresh`, c starts from zero.
template <int rows, int vectors, bool fresh> INLINE void multiply_block(Matrix a, Matrix b, int depth, Matrix c) {
    Floats sums[rows][vectors];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[r][v] = fresh ? Floats{} : load(c.data + r * c.stride + v * lanes);
        }
    }
#pragma GCC unroll 2
    for (int k = 0; k < depth; k++) {
        Floats columns[vectors];
        UNROLLED for (int v = 0; v < vectors; v++) {
            columns[v] = load(b.data + k * b.stride + v * lanes);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const Floats factor = splat(a.data[r * a.stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[r][v] = fused(factor, columns[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            store(c.data + r * c.stride + v * lanes, sums[r][v]);
        }
    }
}

template <int rows, bool fresh> __attribute__((noinline)) void multiply_rows(Matrix a, Matrix b, int depth, Matrix c, int columns) {
    int i = 0;
    for (; 4 * (rows + 1) < registers && i + 4 * lanes <= columns; i += 4 * lanes) {
        multiply_block<rows, 4, fresh>(a, b.from(i), depth, c.from(i));
    }
    for (; i + 2 * lanes <= columns; i += 2 * lanes) {
        multiply_block<rows, 2, fresh>(a, b.from(i), depth, c.from(i));
    }
    if (i < columns) {
        multiply_block<rows, 1, fresh>(a, b.from(i), depth, c.from(i));
    }
}

template <bool fresh> INLINE void multiply(int rows, Matrix a, Matrix b, int depth, Matrix c, int columns) {
    switch (rows) {
        case 1: return multiply_rows<1, fresh>(a, b, depth, c, columns);
        case 2: return multiply_rows<2, fresh>(a, b, depth, c, columns);
        case 3: return multiply_rows<3, fresh>(a, b, depth, c, columns);
        case 4: return multiply_rows<4, fresh>(a, b, depth, c, columns);
        case 5: return multiply_rows<5, fresh>(a, b, depth, c, columns);
        default: return multiply_rows<group_rows, fresh>(a, b, depth, c, columns);
    }
}

}  // namespace
}  // namespace stagemesh::kernels
