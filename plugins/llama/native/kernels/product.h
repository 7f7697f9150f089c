// Matrix products. A thread takes rows in panels of 16. It unpacks one block of the panel,
// multiplies it by every token, and meanwhile prefetches as much of the next panel, so that memory
// and arithmetic are busy together.
//
// A quantized block's sum is of integers, so it is exact. Blocks are added in order.
#pragma once

#include <algorithm>

#include "columns.h"
#include "formats.h"
#include "ops.h"
#include "schedule.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

// Multiplied by one reading of the weights. Their activations stay in cache.
constexpr int pass_tokens = 128;

// One token's, for the rows of a panel.
using Sums = __m256[2];

// `Tiles` is a format, with `Activations` and `multiply` for one instruction set.
// `x` has every token's first block, then every token's second.
template <typename Tiles>
void multiply_panel(const char * weights, size_t stride, int64_t blocks, const char * next,
                    const typename Tiles::Activations * x, int tokens, Sums * sums) {
    constexpr size_t block_bytes = sizeof(typename Tiles::Block);
    // The lookahead advances twice for every 16 bytes of eight rows, and once for each group of a tile.
    const size_t advances =
        4 * (block_bytes / 16) + (tokens + Tiles::tile - 1) / Tiles::tile * (Tiles::size / Tiles::group);
    const size_t step = (panel_rows * block_bytes + advances - 1) / advances;
    // Unpacking runs a block ahead, so that no load waits for a store.
    alignas(cache_line) typename Tiles::Panel panels[2];
    for (int64_t block = 0; block <= blocks; block++) {
        Lookahead ahead = { next + block * panel_rows * block_bytes, step };
        for (int half = 0; half < 2 && block < blocks; half++) {
            const char * first = weights + 8 * half * stride + block * block_bytes;
            asm("" : "+r"(first));  // or the compiler keeps a pointer to every row, on the stack
            Tiles::unpack({ first, stride, ahead }, panels[block & 1], half);
        }
        if (block == 0) {
            prefetch(ahead.address, next + panel_rows * block_bytes - ahead.address);
        } else {
            Tiles::multiply(panels[~block & 1], x + (block - 1) * tokens, tokens, sums, ahead);
        }
    }
}

// The columns from `first` on that one pass takes.
inline int pass_width(const Column * columns, int64_t first, int64_t count) {
    int width = 1;
    while (width < pass_tokens && first + width < count && columns[first + width].weights == columns[first].weights) {
        width++;
    }
    return width;
}

template <typename Tiles>
void multiply_pass(const ggml_tensor * matrix, const Column * columns, int tokens,
                   const typename Tiles::Activations * x, Schedule & schedule) {
    // A last, short panel starts early, and drops the rows that it repeats.
    const auto first_row = [&](int64_t panel) { return std::min(panel * panel_rows, matrix->ne[1] - panel_rows); };
    const size_t stride = matrix->nb[1];
    alignas(cache_line) Sums sums[pass_tokens];
    for (int64_t panel = schedule.take(), next; panel != Schedule::done; panel = next) {
        next = schedule.take();
        const int64_t row = first_row(panel), repeated = panel * panel_rows - row;
        memset(sums, 0, tokens * sizeof(Sums));
        if (const char * weights = columns->weights) {
            const int64_t next_row = next == Schedule::done ? row : first_row(next);
            multiply_panel<Tiles>(weights + row * stride, stride, matrix->ne[0] / Tiles::size,
                                  weights + next_row * stride, x, tokens, sums);
        }
        for (int t = 0; t < tokens; t++) {
            if (repeated) {
                memcpy(columns[t].output + row + repeated, (float *) sums[t] + repeated,
                       (panel_rows - repeated) * sizeof(float));
            } else {
                memcpy(columns[t].output + row, sums[t], sizeof(Sums));
            }
        }
    }
}

// The work area has every thread's own list of columns, then the activations, which they share.
inline size_t list_bytes(const ggml_tensor * op) {
    return GGML_PAD(count_columns(op) * sizeof(Column), cache_line);
}

template <typename Tiles> size_t product_work_size(const ggml_tensor * op, int threads) {
    const int64_t blocks = op->src[0]->ne[0] / Tiles::size;
    return cache_line + threads * list_bytes(op) + count_columns(op) * blocks * sizeof(typename Tiles::Activations);
}

template <typename Tiles> void compute_product(ggml_tensor * op, const ggml_cpu_team & team) {
    const int64_t count = count_columns(op), blocks = op->src[0]->ne[0] / Tiles::size;
    auto * columns = (Column *) (line_aligned(team.work) + team.ith * list_bytes(op));
    auto * x = (typename Tiles::Activations *) (line_aligned(team.work) + team.nth * list_bytes(op));
    list_columns(op, columns);
    for (int64_t first = 0, width; first < count; first += width) {
        width = pass_width(columns, first, count);
        for (int64_t block = blocks * team.ith / team.nth; block < blocks * (team.ith + 1) / team.nth; block++) {
            for (int t = 0; t < width; t++) {
                x[first * blocks + block * width + t].set(columns[first + t].input + block * Tiles::size);
            }
        }
    }
    Schedule schedule((op->ne[0] + panel_rows - 1) / panel_rows, team);
    team.barrier(team.pool);
    for (int64_t first = 0, width; first < count; first += width) {
        width = pass_width(columns, first, count);
        multiply_pass<Tiles>(op->src[0], columns + first, width, x + first * blocks, schedule);
    }
}

template <typename Tiles> constexpr Kernel product_kernel = { product_work_size<Tiles>, compute_product<Tiles> };

}  // namespace stagemesh::kernels
END_TARGET
