// Products in NEON, with its instructions for dot products. ymm.h says what each function does.
#ifdef __aarch64__

#include <arm_neon.h>

#include "product.h"

#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace stagemesh::kernels {
namespace {

constexpr int lanes = 4, registers = 32;
constexpr Dots dots = Dots::both_signed;

#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE Words shift_right(Words x, int count) {
    return x >> count;
}

INLINE Words repeat(const void * address) {
    return load<Words>(address);
}

INLINE Words shuffle(Words bytes, Words places) {
    return (Words) vqtbl1q_u8((uint8x16_t) bytes, (uint8x16_t) places);
}

template <int odd> INLINE Words alternate(Words a, Words b) {
    return odd ? vuzp2q_u32(a, b) : vuzp1q_u32(a, b);
}

INLINE Words load_bytes(const void * address) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(address)))));
}

INLINE Floats load_halves(const void * address) {
    return vcvt_f32_f16(load<float16x4_t>(address));
}

INLINE Floats half(Words pairs, int which) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(pairs >> 16 * which)));
}

INLINE void transpose(const char * first, size_t stride, Words (&words)[4]) {
    const Words x[] = { load<Words>(first), load<Words>(first + stride), load<Words>(first + 2 * stride),
                        load<Words>(first + 3 * stride) };
    const Words a = alternate<0>(x[0], x[1]), b = alternate<1>(x[0], x[1]);
    const Words c = alternate<0>(x[2], x[3]), d = alternate<1>(x[2], x[3]);
    words[0] = alternate<0>(a, c);
    words[1] = alternate<0>(b, d);
    words[2] = alternate<1>(a, c);
    words[3] = alternate<1>(b, d);
}

INLINE Words add_dot(Words sum, Words weights, Words x) {
    return (Words) vdotq_s32((int32x4_t) sum, (int8x16_t) weights, (int8x16_t) x);
}

#include "tiles.h"

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Product * stagemesh::kernels::neon_product(ggml_type type) {
    return product_for(type);
}

#endif
