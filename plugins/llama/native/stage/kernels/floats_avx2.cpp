#ifdef __x86_64__

#include <immintrin.h>

#include "floats.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

constexpr int lanes = 8, registers = 16;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints rounded(Floats x) { return (Ints) _mm256_cvtps_epi32(x); }
INLINE bool any(Ints x) { return !_mm256_testz_si256((__m256i) x, (__m256i) x); }
INLINE Floats from_halves(const void * at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) at)); }
INLINE Ints from_shorts(const void * at) { return (Ints) _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *) at)); }
INLINE Ints from_bytes(const void * at) { return (Ints) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *) at)); }

INLINE void read_columns(const float * first, size_t stride, Floats (&x)[4]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm256_loadu2_m128(first + (i + 4) * stride, first + i * stride);
    }
    const auto a = (__m256d) _mm256_unpacklo_ps(x[0], x[1]), b = (__m256d) _mm256_unpackhi_ps(x[0], x[1]);
    const auto c = (__m256d) _mm256_unpacklo_ps(x[2], x[3]), d = (__m256d) _mm256_unpackhi_ps(x[2], x[3]);
    x[0] = (Floats) _mm256_unpacklo_pd(a, c);
    x[1] = (Floats) _mm256_unpackhi_pd(a, c);
    x[2] = (Floats) _mm256_unpacklo_pd(b, d);
    x[3] = (Floats) _mm256_unpackhi_pd(b, d);
}

}  // namespace
}  // namespace stagemesh::kernels

#include "float_ops.h"
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::avx2_floats(const ggml_tensor * op) {
    return float_kernel(op);
}

#endif
