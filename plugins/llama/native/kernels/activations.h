// One block of a token's activations. For quantized weights they are rounded to 8 bits.
#pragma once

#include "avx2.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

INLINE __m256 magnitude(__m256 x) {
    return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x);
}

// Each value plus its neighbour.
INLINE __m256 paired(__m256 x) {
    return _mm256_add_ps(x, _mm256_permute_ps(x, 0xb1));
}

template <int size> INLINE float peak_of(const float * x) {
    __m256 peaks = _mm256_setzero_ps();
    for (int i = 0; i < size; i += 8) {
        peaks = _mm256_max_ps(peaks, magnitude(_mm256_loadu_ps(x + i)));
    }
    return largest(peaks);
}

// The least peak at which no 16-bit sum can overflow, whatever the 8-bit weights. After rounding, a
// pair adds up to at most 128, and the magnitudes of the eight values that share a sum to at most 255.
// Blocks with an outlier, which cause most of the rounding error, are seldom made coarser by this.
INLINE float safe_peak_of(const float * x) {
    __m256 peaks = _mm256_setzero_ps();
    for (int i = 0; i < 32; i += 16) {
        const __m256 a = _mm256_loadu_ps(x + i), b = _mm256_loadu_ps(x + i + 8);
        const __m256 fours = paired(_mm256_add_ps(magnitude(a), magnitude(b)));
        const __m256 eights = _mm256_add_ps(fours, _mm256_permute2f128_ps(fours, fours, 1));
        peaks = _mm256_max_ps(peaks, _mm256_mul_ps(eights, _mm256_set1_ps(127.0f / 251)));
        peaks = _mm256_max_ps(peaks, _mm256_max_ps(magnitude(a), magnitude(paired(a))));
        peaks = _mm256_max_ps(peaks, _mm256_max_ps(magnitude(b), magnitude(paired(b))));
    }
    return largest(peaks);
}

// Rounds `size` values to multiples of the returned step, with `peak` at 127 of it.
template <int size> INLINE float quantize(const float * x, float peak, int8_t * q) {
    const __m256 factor = _mm256_set1_ps(peak > 1e-30f ? 127 / peak : 0);
    for (int i = 0; i < size; i += 32) {
        __m256i n[4];
        UNROLLED for (int j = 0; j < 4; j++) {
            n[j] = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + i + 8 * j), factor));
        }
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(n[0], n[1]), _mm256_packs_epi32(n[2], n[3]));
        _mm256_storeu_si256((__m256i *) (q + i),
                            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    // Upstream keeps the step of a short block in 16 bits.
    return size == 32 ? _cvtsh_ss(_cvtss_sh(peak / 127, 0)) : peak / 127;
}

// The sum of `count` bytes in two parts: of the first two in every four, and of the last two.
template <int count> INLINE void sum_pairs(const int8_t * q, int16_t (&parts)[2]) {
    __m128i sums = _mm_setzero_si128();
    for (int i = 0; i < count; i += 16) {
        sums = _mm_add_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), load16(q + i)));
    }
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
    memcpy(parts, &sums, sizeof parts);
}

// For a BytePanel. A group's products are added up in two 16-bit sums or, with VNNI, in one of 32.
template <typename Format, bool vnni = false> struct ByteActivations {
    static constexpr int groups = Format::size / Format::group;

    int8_t q[Format::size];
    float step;
    // With a zero point, what it takes from each group's sums. With minimums, the sum of each 32.
    int16_t sums[Format::has_minimums ? 4 : groups][2];

    INLINE void set(const float * x) {
        step = quantize<Format::size>(x, Format::zero == 128 ? safe_peak_of(x) : peak_of<Format::size>(x), q);
        int16_t parts[2];
        if constexpr (Format::has_minimums) {
            for (int i = 0; i < 8; i++) {
                sum_pairs<32>(q + 32 * i, parts);
                sums[i / 2][i % 2] = parts[0] + parts[1];
            }
        } else {
            for (int i = 0; i < groups; i++) {
                sum_pairs<Format::group>(q + Format::group * i, parts);
                if constexpr (vnni) {
                    const int32_t whole = -Format::zero * (parts[0] + parts[1]);
                    memcpy(sums[i], &whole, sizeof whole);
                } else {
                    sums[i][0] = -Format::zero * parts[0];
                    sums[i][1] = -Format::zero * parts[1];
                }
            }
        }
    }
};

struct FloatActivations {
    float values[32];

    INLINE void set(const float * x) { memcpy(values, x, sizeof values); }
};

}  // namespace stagemesh::kernels
END_TARGET
