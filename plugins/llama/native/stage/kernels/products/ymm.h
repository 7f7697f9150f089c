// The vector layer in AVX2. zmm.h and neon.cpp have the same functions.
#pragma once

constexpr int lanes = 8, registers = 16;

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

// By a count that need not be a constant.
INLINE Words shift_right(Words x, int count) {
    return __builtin_constant_p(count) ? x >> count : (Words) _mm256_srlv_epi32((__m256i) x, _mm256_set1_epi32(count));
}

// Sixteen bytes, as often as they fit.
INLINE Words repeat(const void * address) {
    return (Words) _mm256_broadcastsi128_si256(load<__m128i>(address));
}

// Within every sixteen bytes, those at the given places.
INLINE Words shuffle(Words bytes, Words places) {
    return (Words) _mm256_shuffle_epi8((__m256i) bytes, (__m256i) places);
}

// Within every sixteen bytes, the even (0) or odd (1) words of `a`, then those of `b`.
template <int odd> INLINE Words alternate(Words a, Words b) {
    return (Words) _mm256_shuffle_ps((__m256) a, (__m256) b, odd ? 0xdd : 0x88);
}

INLINE Words load_bytes(const void * address) {
    return (Words) _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *) address));
}

INLINE Floats load_halves(const void * address) {
    return _mm256_cvtph_ps(load<__m128i>(address));
}

// The 16-bit float in the low (0) or high (1) half of each word.
INLINE Floats half(Words pairs, int which) {
    const uint8_t order[] = { 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15 };
    const __m256i apart = _mm256_permute4x64_epi64((__m256i) shuffle(pairs, repeat(order)), 0xd8);
    return _mm256_cvtph_ps(which ? _mm256_extracti128_si256(apart, 1) : _mm256_castsi256_si128(apart));
}

// Sixteen bytes of each row, as four vectors with four bytes of each row.
INLINE void transpose(const char * first, size_t stride, Words (&words)[4]) {
    __m256i x[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(first + i * stride)),
                                       load<__m128i>(first + (i + 4) * stride), 1);
    }
    const __m256i a = _mm256_unpacklo_epi32(x[0], x[1]), b = _mm256_unpackhi_epi32(x[0], x[1]);
    const __m256i c = _mm256_unpacklo_epi32(x[2], x[3]), d = _mm256_unpackhi_epi32(x[2], x[3]);
    words[0] = (Words) _mm256_unpacklo_epi64(a, c);
    words[1] = (Words) _mm256_unpackhi_epi64(a, c);
    words[2] = (Words) _mm256_unpacklo_epi64(b, d);
    words[3] = (Words) _mm256_unpackhi_epi64(b, d);
}

// The products of unsigned and signed bytes, summed in pairs.
INLINE Shorts byte_products(Words weights, Words x) {
    return (Shorts) _mm256_maddubs_epi16((__m256i) weights, (__m256i) x);
}

// The products of 16-bit numbers, summed in pairs.
INLINE Words short_products(Words a, Words b) {
    return (Words) _mm256_madd_epi16((__m256i) a, (__m256i) b);
}
