// A block of a panel times a few tokens, in AVX-512 VNNI. The integer sums are those of AVX2, and
// are scaled by the same operations, so the results have the same bits.
#ifdef __x86_64__

// GCC 12 warns about its own AVX-512 header.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "activations.h"
#include "product.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")
namespace stagemesh::kernels {
namespace {

INLINE __m512i in_every_lane(const void * address) {
    int32_t bytes;
    memcpy(&bytes, address, sizeof bytes);
    return _mm512_set1_epi32(bytes);
}

INLINE __m512 add_block(__m512 sum, __m512i exact, const __m256 * weight_step, float token_step) {
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(exact),
                           _mm512_mul_ps(_mm512_loadu_ps(weight_step), _mm512_set1_ps(token_step)), sum);
}

template <typename Format> struct Tiles : Format {
    using Panel = typename Format::Panel;
    using Activations = ByteActivations<Format, true>;
    static constexpr int tile = 8;  // tokens in registers at once

    template <int tokens>
    static INLINE void multiply_group(const Panel & panel, const Activations * x, int group, __m512i * exact) {
        constexpr int steps = Format::group / 4;
        __m512i dots[tokens];
        UNROLLED for (int t = 0; t < tokens; t++) {
            dots[t] = Format::zero ? in_every_lane(x[t].sums[group]) : _mm512_setzero_si512();
        }
        UNROLLED for (int step = 0; step < steps; step++) {
            const int i = group * steps + step;
            UNROLLED for (int t = 0; t < tokens; t++) {
                dots[t] = _mm512_dpbusd_epi32(dots[t], _mm512_loadu_si512(panel.q[i]), in_every_lane(x[t].q + 4 * i));
            }
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            if constexpr (Format::has_scales) {
                dots[t] = _mm512_mullo_epi32(dots[t], _mm512_srai_epi32(_mm512_loadu_si512(panel.scales[group]), 16));
            }
            exact[t] = _mm512_add_epi32(exact[t], dots[t]);
        }
    }

    template <int tokens>
    static INLINE void multiply_tile(const Panel & panel, const Activations * x, Sums * sums, Lookahead & ahead) {
        __m512i exact[tokens] = {};
#pragma GCC unroll 2
        for (int group = 0; group < Format::size / Format::group; group++) {
            ahead.advance();
            multiply_group<tokens>(panel, x, group, exact);
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            __m512 sum = add_block(_mm512_loadu_ps(sums[t]), exact[t], panel.step, x[t].step);
            if constexpr (Format::has_minimums) {
                __m512i lowered = _mm512_setzero_si512();
                UNROLLED for (int i = 0; i < 4; i++) {
                    lowered = _mm512_dpwssd_epi32(lowered, _mm512_loadu_si512(panel.minimums[i]),
                                                  in_every_lane(x[t].sums[i]));
                }
                sum = add_block(sum, lowered, panel.floor, -x[t].step);
            }
            _mm512_storeu_ps(sums[t], sum);
        }
    }

    template <int width = tile>
    static void multiply(const Panel & panel, const Activations * x, int tokens, Sums * sums, Lookahead ahead) {
        for (; tokens >= width; tokens -= width, x += width, sums += width) {
            multiply_tile<width>(panel, x, sums, ahead);
        }
        if constexpr (width > 1) {
            multiply<width / 2>(panel, x, tokens, sums, ahead);
        }
    }
};

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::vnni_product(ggml_type weight) {
    switch (weight) {
        case GGML_TYPE_Q4_0: return &product_kernel<Tiles<Q4_0>>;
        case GGML_TYPE_Q5_0: return &product_kernel<Tiles<Q5_0>>;
        case GGML_TYPE_Q8_0: return &product_kernel<Tiles<Q8_0>>;
        case GGML_TYPE_Q4_K: return &product_kernel<Tiles<Q4_K>>;
        case GGML_TYPE_Q5_K: return &product_kernel<Tiles<Q5_K>>;
        case GGML_TYPE_Q6_K: return &product_kernel<Tiles<Q6_K>>;
        default: return nullptr;
    }
}

#endif
