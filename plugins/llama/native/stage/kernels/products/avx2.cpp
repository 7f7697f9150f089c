// Products in AVX2.
#ifdef __x86_64__

#include <immintrin.h>

#include "product.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

#include "ymm.h"

constexpr Dots dots = Dots::none;

#include "tiles.h"

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Product * stagemesh::kernels::avx2_product(ggml_type type) {
    return product_for(type);
}

#endif
