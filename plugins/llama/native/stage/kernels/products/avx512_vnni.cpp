// Products in AVX-512 with VNNI.
#ifdef __x86_64__

// GCC 12 warns about its own AVX-512 header.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include "product.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace stagemesh::kernels {
namespace {

#include "zmm.h"

constexpr Dots dots = Dots::unsigned_weights;

// From the intrinsic, GCC copies the sum between registers at every step.
INLINE Words add_dot(Words sum, Words weights, Words x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}

#include "tiles.h"

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Product * stagemesh::kernels::avx512_vnni_product(ggml_type type) {
    return product_for(type);
}

#endif
