// Products in AVX-VNNI, which is AVX2 with dot products.
#ifdef __x86_64__

#include <immintrin.h>

#include "product.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

#include "ymm.h"

constexpr Dots dots = Dots::unsigned_weights;

// From the intrinsic, GCC copies the sum between registers at every step.
INLINE Words add_dot(Words sum, Words weights, Words x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
    return sum;
}

#include "tiles.h"

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Product * stagemesh::kernels::avx_vnni_product(ggml_type type) {
    return product_for(type);
}

#endif
