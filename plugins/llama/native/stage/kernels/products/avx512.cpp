// Products in AVX-512 without VNNI.
#ifdef __x86_64__

// GCC 12 warns about its own AVX-512 header.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include "product.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace stagemesh::kernels {
namespace {

#include "zmm.h"

constexpr Dots dots = Dots::none;

#include "tiles.h"

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Product * stagemesh::kernels::avx512_product(ggml_type type) {
    return product_for(type);
}

#endif
