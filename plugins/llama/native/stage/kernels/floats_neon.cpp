#ifdef __aarch64__

#include <arm_neon.h>

#include "floats.h"

namespace stagemesh::kernels {
namespace {

constexpr int lanes = 4, registers = 32;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // as on x86, where one is NaN
INLINE Ints rounded(Floats x) { return vcvtnq_s32_f32(x); }
INLINE bool any(Ints x) { return vmaxvq_u32((uint32x4_t) x); }
INLINE Floats from_halves(const void * at) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *) at))); }
INLINE Ints from_shorts(const void * at) { return vmovl_s16(vreinterpret_s16_u8(vld1_u8((const uint8_t *) at))); }

INLINE Ints from_bytes(const void * at) {
    uint32_t four;
    memcpy(&four, at, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

INLINE void read_columns(const float * first, size_t stride, Floats (&x)[4]) {
    const float32x4x2_t a = vuzpq_f32(vld1q_f32(first), vld1q_f32(first + stride));
    const float32x4x2_t b = vuzpq_f32(vld1q_f32(first + 2 * stride), vld1q_f32(first + 3 * stride));
    UNROLLED for (int i = 0; i < 2; i++) {
        x[i] = vuzp1q_f32(a.val[i], b.val[i]);
        x[i + 2] = vuzp2q_f32(a.val[i], b.val[i]);
    }
}

}  // namespace
}  // namespace stagemesh::kernels

#include "float_ops.h"

const stagemesh::kernels::Kernel * stagemesh::kernels::neon_floats(const ggml_tensor * op) {
    return float_kernel(op);
}

#endif
