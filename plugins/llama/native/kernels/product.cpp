// Matrix products. A thread walks its rows in panels of 16. It unpacks one block of the panel,
// multiplies it by every token, and meanwhile prefetches as much of the next panel, so that memory
// and arithmetic are busy together.
//
// Within a block the sum is of integers, so it is exact. Blocks are added in order, by one FMA each.
#ifdef __x86_64__

#include <algorithm>

#include "columns.h"
#include "formats.h"
#include "ops.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

constexpr int tile_tokens = 4;    // in registers at once
constexpr int pass_tokens = 128;  // multiplied by one reading of the weights; their activations stay in cache

using Sums = __m256[2];  // one token's, for the rows of a panel

INLINE void add_block(__m256 & sum, __m256i exact, __m256 weight_step, float token_step) {
    sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact), _mm256_mul_ps(weight_step, _mm256_set1_ps(token_step)), sum);
}

template <int tokens> INLINE void multiply_tile(const FloatPanel & panel, const FloatActivations * x, Sums * sums) {
    __m256 block[tokens][2] = {};
    PRAGMA(GCC unroll 4) for (int i = 0; i < 32; i++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int half = 0; half < 2; half++) {
                block[t][half] = _mm256_fmadd_ps(panel.weights[i][half], _mm256_set1_ps(x[t].values[i]), block[t][half]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            sums[t][half] = _mm256_add_ps(sums[t][half], block[t][half]);
        }
    }
}

template <int tokens> INLINE void multiply_tile(const WordPanel & panel, const WordActivations * x, Sums * sums) {
    __m256i exact[tokens][2];
    UNROLLED for (int i = 0; i < 16; i++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            const __m256i pair = broadcast4(x[t].q + 2 * i);
            UNROLLED for (int half = 0; half < 2; half++) {
                if (i == 0) {
                    exact[t][half] = _mm256_madd_epi16(panel.q[i][half], pair);
                } else {
                    add_word_products(exact[t][half], panel.q[i][half], pair);
                }
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            add_block(sums[t][half], exact[t][half], panel.step[half], x[t].step);
        }
    }
}

// The 16-bit sums may wrap on the way: they start from the zero point's share, and end in range.
template <int tokens, typename Format>
INLINE void multiply_group(const typename Format::Panel & panel, const ByteActivations<Format> * x, int group, __m256i (*exact)[2]) {
    constexpr int steps = Format::group / 4;
    __m256i narrow[tokens][2];
    UNROLLED for (int step = 0; step < steps; step++) {
        const int i = group * steps + step;
        UNROLLED for (int t = 0; t < tokens; t++) {
            const __m256i four = broadcast4(x[t].q + 4 * i);
            UNROLLED for (int half = 0; half < 2; half++) {
                if (step == 0) {
                    const __m256i start = Format::zero ? broadcast4(x[t].sums[group]) : _mm256_setzero_si256();
                    narrow[t][half] = _mm256_add_epi16(start, _mm256_maddubs_epi16(panel.q[i][half], four));
                } else {
                    add_byte_products(narrow[t][half], panel.q[i][half], four);
                }
            }
        }
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        const __m256i scale = Format::has_scales ? panel.scales[group][half] : _mm256_set1_epi16(1);
        UNROLLED for (int t = 0; t < tokens; t++) {
            exact[t][half] = _mm256_add_epi32(exact[t][half], _mm256_madd_epi16(narrow[t][half], scale));
        }
    }
}

template <int tokens, typename Format>
INLINE void multiply_tile(const typename Format::Panel & panel, const ByteActivations<Format> * x, Sums * sums) {
    __m256i exact[tokens][2] = {};
    PRAGMA(GCC unroll 1) for (int group = 0; group < Format::size / Format::group; group++) {
        multiply_group<tokens>(panel, x, group, exact);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            add_block(sums[t][half], exact[t][half], panel.step[half], x[t].step);
            if constexpr (Format::has_minimums) {
                __m256i lowered = _mm256_setzero_si256();
                UNROLLED for (int i = 0; i < 4; i++) {
                    lowered = _mm256_add_epi32(lowered, _mm256_madd_epi16(panel.minimums[i][half], broadcast4(x[t].sums[i])));
                }
                add_block(sums[t][half], lowered, panel.floor[half], -x[t].step);
            }
        }
    }
}

// `x` has every token's first block, then every token's second.
template <typename Format>
void multiply_panel(const char * weights, size_t stride, int64_t blocks, const char * next, const typename Format::Activations * x, int tokens, Sums * sums) {
    constexpr size_t block_bytes = sizeof(typename Format::Block);
    typename Format::Panel panel;
    for (int64_t block = 0; block < blocks; block++, x += tokens) {
        for (int half = 0; half < 2; half++) {
            const char * first = weights + 8 * half * stride + block * block_bytes;
            asm("" : "+r"(first));  // or the compiler keeps a pointer to every row, on the stack
            prefetch(next + (2 * block + half) * 8 * block_bytes, 8 * block_bytes);
            Format::unpack({first, stride}, panel, half);
        }
        int t = 0;
        for (; t + tile_tokens <= tokens; t += tile_tokens) {
            asm volatile("" : "+m"(panel));  // or the compiler copies the panel, to hoist its loads
            multiply_tile<tile_tokens>(panel, x + t, sums + t);
        }
        asm volatile("" : "+m"(panel));
        switch (tokens - t) {
            case 1: multiply_tile<1>(panel, x + t, sums + t); break;
            case 2: multiply_tile<2>(panel, x + t, sums + t); break;
            case 3: multiply_tile<3>(panel, x + t, sums + t); break;
        }
    }
}

// The columns from `first` on that one pass takes.
int pass_width(const Column * columns, int64_t first, int64_t count) {
    int width = 1;
    while (width < pass_tokens && first + width < count && columns[first + width].weights == columns[first].weights) {
        width++;
    }
    return width;
}

template <typename Format>
void multiply_pass(const ggml_tensor * matrix, const Column * columns, int tokens, const typename Format::Activations * x, const ggml_cpu_team & team) {
    const int64_t rows = matrix->ne[1], panels = (rows + panel_rows - 1) / panel_rows;
    const int64_t end = panels * (team.ith + 1) / team.nth;
    const size_t stride = matrix->nb[1];
    Sums sums[pass_tokens];
    for (int64_t panel = panels * team.ith / team.nth; panel < end; panel++) {
        // A last, short panel starts early, and drops the rows that it repeats.
        const int64_t row = std::min(panel * panel_rows, rows - panel_rows), repeated = panel * panel_rows - row;
        memset(sums, 0, tokens * sizeof(Sums));
        if (columns->weights) {
            const char * weights = columns->weights + row * stride;
            const char * next = panel + 1 < end ? weights + panel_rows * stride : weights;
            multiply_panel<Format>(weights, stride, matrix->ne[0] / Format::size, next, x, tokens, sums);
        }
        for (int t = 0; t < tokens; t++) {
            if (repeated) {
                memcpy(columns[t].output + row + repeated, (float *) sums[t] + repeated, (panel_rows - repeated) * sizeof(float));
            } else {
                memcpy(columns[t].output + row, sums[t], sizeof(Sums));
            }
        }
    }
}

// The work area has every thread's own list of columns, then the activations, which they share.
size_t list_bytes(const ggml_tensor * op) {
    return GGML_PAD(count_columns(op) * sizeof(Column), cache_line);
}

template <typename Format> size_t work_size(const ggml_tensor * op, int threads) {
    const int64_t blocks = op->src[0]->ne[0] / Format::size;
    return cache_line + threads * list_bytes(op) + count_columns(op) * blocks * sizeof(typename Format::Activations);
}

template <typename Format> void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int64_t count = count_columns(op), blocks = op->src[0]->ne[0] / Format::size;
    auto * columns = (Column *) (line_aligned(team.work) + team.ith * list_bytes(op));
    auto * x = (typename Format::Activations *) (line_aligned(team.work) + team.nth * list_bytes(op));
    list_columns(op, columns);
    for (int64_t first = 0, width; first < count; first += width) {
        width = pass_width(columns, first, count);
        for (int64_t block = blocks * team.ith / team.nth; block < blocks * (team.ith + 1) / team.nth; block++) {
            for (int t = 0; t < width; t++) {
                x[first * blocks + block * width + t].set(columns[first + t].input + block * Format::size);
            }
        }
    }
    team.barrier(team.pool);
    for (int64_t first = 0, width; first < count; first += width) {
        width = pass_width(columns, first, count);
        multiply_pass<Format>(op->src[0], columns + first, width, x + first * blocks, team);
    }
}

template <typename Format> constexpr Kernel kernel = {work_size<Format>, compute<Format>};

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::avx2_product(ggml_type weight) {
    switch (weight) {
        case GGML_TYPE_F32: return &kernel<Floats<GGML_TYPE_F32>>;
        case GGML_TYPE_F16: return &kernel<Floats<GGML_TYPE_F16>>;
        case GGML_TYPE_BF16: return &kernel<Floats<GGML_TYPE_BF16>>;
        case GGML_TYPE_Q4_0: return &kernel<Q4_0>;
        case GGML_TYPE_Q5_0: return &kernel<Q5_0>;
        case GGML_TYPE_Q8_0: return &kernel<Q8_0>;
        case GGML_TYPE_Q4_K: return &kernel<Q4_K>;
        case GGML_TYPE_Q5_K: return &kernel<Q5_K>;
        case GGML_TYPE_Q6_K: return &kernel<Q6_K>;
        default: return nullptr;
    }
}

#endif
