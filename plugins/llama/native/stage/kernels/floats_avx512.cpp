#ifdef __x86_64__

// GCC 12 takes the undefined vectors in its own intrinsics for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include "floats.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace stagemesh::kernels {
namespace {

constexpr int lanes = 16, registers = 32;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints rounded(Floats x) { return (Ints) _mm512_cvtps_epi32(x); }
INLINE bool any(Ints x) { return _mm512_test_epi32_mask((__m512i) x, (__m512i) x); }
INLINE Floats from_halves(const void * at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) at)); }
INLINE Ints from_shorts(const void * at) { return (Ints) _mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *) at)); }
INLINE Ints from_bytes(const void * at) { return (Ints) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *) at)); }

INLINE void read_columns(const float * first, size_t stride, Floats (&x)[4]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm512_castps128_ps512(_mm_loadu_ps(first + i * stride));
        x[i] = _mm512_insertf32x4(x[i], _mm_loadu_ps(first + (i + 4) * stride), 1);
        x[i] = _mm512_insertf32x4(x[i], _mm_loadu_ps(first + (i + 8) * stride), 2);
        x[i] = _mm512_insertf32x4(x[i], _mm_loadu_ps(first + (i + 12) * stride), 3);
    }
    const auto a = (__m512d) _mm512_unpacklo_ps(x[0], x[1]), b = (__m512d) _mm512_unpackhi_ps(x[0], x[1]);
    const auto c = (__m512d) _mm512_unpacklo_ps(x[2], x[3]), d = (__m512d) _mm512_unpackhi_ps(x[2], x[3]);
    x[0] = (Floats) _mm512_unpacklo_pd(a, c);
    x[1] = (Floats) _mm512_unpackhi_pd(a, c);
    x[2] = (Floats) _mm512_unpacklo_pd(b, d);
    x[3] = (Floats) _mm512_unpackhi_pd(b, d);
}

}  // namespace
}  // namespace stagemesh::kernels

#include "float_ops.h"
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::avx512_floats(const ggml_tensor * op) {
    return float_kernel(op);
}

#endif
