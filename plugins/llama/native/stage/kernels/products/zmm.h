// The vector layer in AVX-512. ymm.h says what each function does.
#pragma once

constexpr int lanes = 16, registers = 32;

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Words shift_right(Words x, int count) {
    return __builtin_constant_p(count) ? x >> count : (Words) _mm512_srlv_epi32((__m512i) x, _mm512_set1_epi32(count));
}

INLINE Words repeat(const void * address) {
    return (Words) _mm512_broadcast_i32x4(load<__m128i>(address));
}

INLINE Words shuffle(Words bytes, Words places) {
    return (Words) _mm512_shuffle_epi8((__m512i) bytes, (__m512i) places);
}

template <int size> INLINE Halves look_up_halves(const uint16_t * table, Halves indices) {
    if constexpr (size == 64) {
        return (Halves) _mm512_permutex2var_epi16(load<__m512i>(table), (__m512i) indices, load<__m512i>(table + 32));
    } else {
        return (Halves) _mm512_mask_blend_epi16(_mm512_test_epi16_mask((__m512i) indices, _mm512_set1_epi16(size / 2)),
                                                (__m512i) look_up_halves<size / 2>(table, indices),
                                                (__m512i) look_up_halves<size / 2>(table + size / 2, indices));
    }
}

template <int odd> INLINE Words alternate(Words a, Words b) {
    return (Words) _mm512_shuffle_ps((__m512) a, (__m512) b, odd ? 0xdd : 0x88);
}

INLINE Words load_bytes(const void * address) {
    return (Words) _mm512_cvtepu8_epi32(load<__m128i>(address));
}

INLINE Floats load_halves(const void * address) {
    return _mm512_cvtph_ps(load<__m256i>(address));
}

INLINE Floats half(Words pairs, int which) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i) (pairs >> 16 * which)));
}

INLINE void transpose(const char * first, size_t stride, Words (&words)[4]) {
    __m512i x[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm512_castsi128_si512(load<__m128i>(first + i * stride));
        UNROLLED for (int j = 1; j < 4; j++) {
            x[i] = _mm512_mask_broadcast_i32x4(x[i], 15 << 4 * j, load<__m128i>(first + (i + 4 * j) * stride));
        }
    }
    const __m512i a = _mm512_unpacklo_epi32(x[0], x[1]), b = _mm512_unpackhi_epi32(x[0], x[1]);
    const __m512i c = _mm512_unpacklo_epi32(x[2], x[3]), d = _mm512_unpackhi_epi32(x[2], x[3]);
    words[0] = (Words) _mm512_unpacklo_epi64(a, c);
    words[1] = (Words) _mm512_unpackhi_epi64(a, c);
    words[2] = (Words) _mm512_unpacklo_epi64(b, d);
    words[3] = (Words) _mm512_unpackhi_epi64(b, d);
}

INLINE Shorts byte_products(Words weights, Words x) {
    return (Shorts) _mm512_maddubs_epi16((__m512i) weights, (__m512i) x);
}

INLINE Words short_products(Words a, Words b) {
    return (Words) _mm512_madd_epi16((__m512i) a, (__m512i) b);
}
