// What the x86-64 kernels share. The library is built for any x86-64, so vector code stands between
// BEGIN_TARGET and END_TARGET, and runs only after a check of the CPU.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED PRAGMA(GCC unroll 16)

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

constexpr size_t cache_line = 64;

INLINE char * line_aligned(void * address) {
    return (char *) address + -(uintptr_t) address % cache_line;
}

INLINE void prefetch(const char * address, ptrdiff_t bytes) {
    for (ptrdiff_t at = 0; at < bytes; at += cache_line) {
        _mm_prefetch(address + at, _MM_HINT_T0);
    }
}

INLINE __m128i load16(const void * address) {
    return _mm_loadu_si128((const __m128i *) address);
}

INLINE __m256i load32(const void * address) {
    return _mm256_loadu_si256((const __m256i *) address);
}

// Four bytes, in every lane.
INLINE __m256i broadcast4(const void * address) {
    float bits;
    memcpy(&bits, address, sizeof bits);
    return _mm256_castps_si256(_mm256_set1_ps(bits));
}

INLINE float largest(__m256 x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

// Sixteen bytes of each of eight rows, as four vectors with four bytes of each row.
INLINE void read_eight(const char * first, size_t stride, __m256i (&x)[4]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load16(first + i * stride)),
                                       load16(first + (i + 4) * stride), 1);
    }
    const __m256i a = _mm256_unpacklo_epi32(x[0], x[1]), b = _mm256_unpackhi_epi32(x[0], x[1]);
    const __m256i c = _mm256_unpacklo_epi32(x[2], x[3]), d = _mm256_unpackhi_epi32(x[2], x[3]);
    x[0] = _mm256_unpacklo_epi64(a, c);
    x[1] = _mm256_unpackhi_epi64(a, c);
    x[2] = _mm256_unpacklo_epi64(b, d);
    x[3] = _mm256_unpackhi_epi64(b, d);
}

}  // namespace stagemesh::kernels
END_TARGET
