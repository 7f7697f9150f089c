// One row of attention's scores, turned into weights.
#pragma once

#include <algorithm>
#include <cmath>

#include "avx2.h"
#include "ggml.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

struct Span {
    int64_t begin = INT32_MAX, end = 0;

    bool meets(Span other) const { return begin < other.end && other.begin < end; }

    void cover(Span other) {
        begin = std::min(begin, other.begin);
        end = std::max(end, other.end);
    }
};

// What one token adds to each column's score: minus infinity where it must not look.
struct Mask {
    const ggml_fp16_t * values;  // NULL for zeros
    const int32_t * list;        // a negative entry is padding
    int64_t columns;
    Span span;  // of the visible columns, widened to multiples of 8

    static Mask of(const ggml_fp16_t * values, const int32_t * list, int64_t columns) {
        Mask mask = { values, list, columns, {} };
        int64_t begin = 0, end = GGML_PAD(columns, 8);
        while (begin < end && mask.hides(end - 8)) {
            end -= 8;
        }
        while (begin < end && mask.hides(begin)) {
            begin += 8;
        }
        mask.span = begin < end ? Span{ begin, end } : Span{};
        return mask;
    }

    INLINE bool hides(int64_t first) const {
        return !_mm256_movemask_ps(_mm256_cmp_ps(eight(first), _mm256_set1_ps(-INFINITY), _CMP_NEQ_UQ));
    }

    INLINE __m256 eight(int64_t first) const {
        if (first + 8 > columns) {
            return last(first);
        }
        const __m256 added = values ? _mm256_cvtph_ps(load16(values + first)) : _mm256_setzero_ps();
        return list ? _mm256_blendv_ps(added, _mm256_set1_ps(-INFINITY), _mm256_castsi256_ps(load32(list + first)))
                    : added;
    }

    INLINE __m256 last(int64_t first) const {
        float added[8];
        for (int64_t i = first; i < first + 8; i++) {
            added[i - first] = i >= columns || (list && list[i] < 0) ? -INFINITY : values ? _cvtsh_ss(values[i]) : 0;
        }
        return _mm256_loadu_ps(added);
    }
};

// e to the x, for x up to 80. Zero below -60, which keeps slow subnormal numbers out of later sums.
INLINE __m256 exponential(__m256 x) {
    const __m256 rounder = _mm256_set1_ps(0x1.8p23f);  // adding it leaves an integer in the low bits
    const __m256 shifted = _mm256_fmadd_ps(x, _mm256_set1_ps(1.44269504f), rounder);
    const __m256 rest = _mm256_fnmadd_ps(_mm256_sub_ps(shifted, rounder), _mm256_set1_ps(0.693147181f), x);
    __m256 series = _mm256_set1_ps(1.0f / 720);
    UNROLLED for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = _mm256_fmadd_ps(series, rest, _mm256_set1_ps(term));
    }
    const __m256i scaled =
        _mm256_add_epi32(_mm256_castps_si256(series), _mm256_slli_epi32(_mm256_castps_si256(shifted), 23));
    return _mm256_and_ps(_mm256_castsi256_ps(scaled), _mm256_cmp_ps(x, _mm256_set1_ps(-60), _CMP_NLT_UQ));
}

INLINE __m256 hyperbolic_tangent(__m256 x) {
    const __m256 one = _mm256_set1_ps(1), power = exponential(_mm256_min_ps(_mm256_set1_ps(80), _mm256_add_ps(x, x)));
    return _mm256_div_ps(_mm256_sub_ps(power, one), _mm256_add_ps(power, one));
}

// ALiBi's factor for the mask.
inline float slope(float max_bias, int64_t head, int64_t heads) {
    if (max_bias <= 0) {
        return 1;
    }
    const int whole = 1 << (int) std::log2(heads);
    return std::exp2(-max_bias / whole * (head < whole ? head + 1 : head - whole + 0.5f));
}

// Replaces the scores in `span`, which covers the mask's, by weights. Returns what to divide them by.
inline float softmax(const ggml_tensor * op, int64_t head, const Mask mask, Span span, float * scores) {
    struct {
        float scale, max_bias, cap;
    } options;
    memcpy(&options, op->op_params, sizeof options);
    const __m256 scale = _mm256_set1_ps(options.cap ? options.scale / options.cap : options.scale);
    const __m256 bias = _mm256_set1_ps(slope(options.max_bias, head, op->ne[1])), hidden = _mm256_set1_ps(-INFINITY);
    const float sink = op->src[4] ? ((const float *) op->src[4]->data)[head] : -INFINITY;

    __m256 peaks = _mm256_set1_ps(std::max(sink, -3e38f));
    for (int64_t i = span.begin; i < span.end; i += 8) {
        __m256 x = _mm256_mul_ps(_mm256_load_ps(scores + i), scale);
        if (options.cap) {
            x = _mm256_mul_ps(hyperbolic_tangent(x), _mm256_set1_ps(options.cap));
        }
        const __m256 added = mask.eight(i);
        x = _mm256_blendv_ps(_mm256_fmadd_ps(added, bias, x), hidden, _mm256_cmp_ps(added, hidden, _CMP_EQ_OQ));
        _mm256_store_ps(scores + i, x);
        peaks = _mm256_max_ps(x, peaks);
    }
    const float peak = largest(peaks);

    constexpr float unit = 0x1p30f;
    __m256i totals = _mm256_setzero_si256();
    for (int64_t i = span.begin; i < span.end; i += 8) {
        const __m256 weights = exponential(_mm256_sub_ps(_mm256_load_ps(scores + i), _mm256_set1_ps(peak)));
        _mm256_store_ps(scores + i, weights);
        const __m256i units = _mm256_cvtps_epi32(_mm256_mul_ps(weights, _mm256_set1_ps(unit)));
        const __m256i pairs = _mm256_add_epi32(units, _mm256_slli_epi64(units, 32));
        totals = _mm256_add_epi64(totals, _mm256_srli_epi64(pairs, 32));
    }
    return (totals[0] + totals[1] + totals[2] + totals[3]) / unit + std::exp(sink - peak);
}

}  // namespace stagemesh::kernels
END_TARGET
