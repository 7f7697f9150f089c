// Keys or values, read from the cache into tiles of floats.
#pragma once

#include <algorithm>

#include "avx2.h"
#include "ggml.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

constexpr int tile_cells = 32;
constexpr int largest_head = 576;

// Some neighbouring heads of one slice. Cells are addressed by the mask's columns.
struct Cells {
    const char * data;
    size_t cell_stride, head_stride;
    ggml_type type;
    int size, bytes;       // of one head of one cell
    const int32_t * list;  // the cell of each column; NULL when they are the same
    int64_t columns, first_head, last_head;
    int64_t ahead_column = 0, ahead_head = 0;

    // Padding stands for any cell: it is masked.
    INLINE const char * at(int64_t column, int64_t head) const {
        column = std::min(column, columns - 1);
        return data + head * head_stride + (list ? std::max(list[column], 0) : column) * cell_stride;
    }

    // Tiles are read head by head, but prefetched in the order of memory, which is cell by cell.
    INLINE void prefetch_from(int64_t column) {
        ahead_column = column;
        ahead_head = first_head;
    }

    INLINE void read(int64_t column, int64_t head, float * row) const {
        const char * cell = at(column, head);
        if (type == GGML_TYPE_F16) {
            for (int i = 0, end = size; i < end; i += 16) {
                _mm256_store_ps(row + i, _mm256_cvtph_ps(load16(cell + 2 * i)));
                _mm256_store_ps(row + i + 8, _mm256_cvtph_ps(load16(cell + 2 * i + 16)));
            }
        } else if (type == GGML_TYPE_F32) {
            memcpy(row, cell, bytes);
        } else {
            ggml_get_type_traits(type)->to_float(cell, row, size);
        }
    }

    // tile[cell][i]
    INLINE void read_tile(int64_t first, int64_t head, float * tile, int count = tile_cells) {
        for (int i = 0; i < count; i++) {
            prefetch(at(ahead_column, ahead_head), bytes);
            if (ahead_head++ == last_head) {
                prefetch_from(ahead_column + 1);
            }
            read(first + i, head, tile + i * size);
        }
    }

    // tile[i][cell]
    INLINE void read_transposed(int64_t first, int64_t head, float * tile) {
        alignas(32) float rows[8 * largest_head];
        for (int cell = 0; cell < tile_cells; cell += 8) {
            read_tile(first + cell, head, rows, 8);
            for (int i = 0; i < size; i += 4) {
                __m256i x[4];
                read_eight((const char *) (rows + i), size * sizeof(float), x);
                UNROLLED for (int j = 0; j < 4; j++) {
                    _mm256_store_si256((__m256i *) (tile + (i + j) * tile_cells + cell), x[j]);
                }
            }
        }
    }
};

}  // namespace stagemesh::kernels
END_TARGET
