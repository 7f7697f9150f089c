// A block of a panel times a few tokens, in AVX2.
#ifdef __x86_64__

#include "activations.h"
#include "product.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

// sum += the products of neighbouring pairs. From intrinsics, compilers gather all of a tile's
// products before they add any, and spill them.
INLINE void add_byte_products(__m256i & sum, __m256i unsigned_bytes, __m256i signed_bytes) {
    __m256i products;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+x"(sum), "=&x"(products)
                 : "x"(unsigned_bytes), "x"(signed_bytes));
}

INLINE void add_block(__m256 & sum, __m256i exact, __m256 weight_step, float token_step) {
    sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact), _mm256_mul_ps(weight_step, _mm256_set1_ps(token_step)), sum);
}

template <int tokens>
INLINE void multiply_tile(const FloatPanel & panel, const FloatActivations * x, Sums * sums, Lookahead & ahead) {
    ahead.advance();
    __m256 block[tokens][2] = {};
#pragma GCC unroll 4
    for (int i = 0; i < 32; i++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int half = 0; half < 2; half++) {
                block[t][half] =
                    _mm256_fmadd_ps(panel.weights[i][half], _mm256_set1_ps(x[t].values[i]), block[t][half]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            sums[t][half] = _mm256_add_ps(sums[t][half], block[t][half]);
        }
    }
}

// The 16-bit sums may wrap on the way: they start from the zero point's share, and end in range.
template <int tokens, typename Format>
INLINE void multiply_group(const typename Format::Panel & panel, const ByteActivations<Format> * x, int group,
                           __m256i (*exact)[2]) {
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
INLINE void multiply_tile(const typename Format::Panel & panel, const ByteActivations<Format> * x, Sums * sums,
                          Lookahead & ahead) {
    __m256i exact[tokens][2] = {};
#pragma GCC unroll 2
    for (int group = 0; group < Format::size / Format::group; group++) {
        ahead.advance();
        multiply_group<tokens>(panel, x, group, exact);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            add_block(sums[t][half], exact[t][half], panel.step[half], x[t].step);
            if constexpr (Format::has_minimums) {
                __m256i lowered = _mm256_setzero_si256();
                UNROLLED for (int i = 0; i < 4; i++) {
                    lowered =
                        _mm256_add_epi32(lowered, _mm256_madd_epi16(panel.minimums[i][half], broadcast4(x[t].sums[i])));
                }
                add_block(sums[t][half], lowered, panel.floor[half], -x[t].step);
            }
        }
    }
}

template <typename Format, typename Input> struct Tiles : Format {
    using Activations = Input;
    static constexpr int tile = 4;  // tokens in registers at once

    // Inlined, it would have the compiler copy the panel in order to hoist its loads.
    __attribute__((noinline)) static void multiply(const typename Format::Panel & panel, const Input * x, int tokens,
                                                   Sums * sums, Lookahead ahead) {
        for (; tokens >= tile; tokens -= tile, x += tile, sums += tile) {
            multiply_tile<tile>(panel, x, sums, ahead);
        }
        switch (tokens) {
            case 1: return multiply_tile<1>(panel, x, sums, ahead);
            case 2: return multiply_tile<2>(panel, x, sums, ahead);
            case 3: return multiply_tile<3>(panel, x, sums, ahead);
        }
    }
};

template <typename Format, typename Input = ByteActivations<Format>>
constexpr Kernel kernel = product_kernel<Tiles<Format, Input>>;

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::avx2_product(ggml_type weight) {
    switch (weight) {
        case GGML_TYPE_F32: return &kernel<Floats<GGML_TYPE_F32>, FloatActivations>;
        case GGML_TYPE_F16: return &kernel<Floats<GGML_TYPE_F16>, FloatActivations>;
        case GGML_TYPE_BF16: return &kernel<Floats<GGML_TYPE_BF16>, FloatActivations>;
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
