// Which kernel takes a product.
#include "../isa.h"
#include "generic.h"
#include "multiplication.h"

namespace stagemesh::kernels {

static const Product * product_of(ggml_type type) {
    switch (isa()) {
#if defined(__x86_64__)
        case Isa::avx2: return avx2_product(type);
        case Isa::avx_vnni: return avx_vnni_product(type);
        case Isa::avx512: return avx512_product(type);
        case Isa::avx512_vnni: return avx512_vnni_product(type);
#elif defined(__aarch64__)
        case Isa::neon: return neon_product(type);
#endif
        default: return nullptr;
    }
}

const Product * product_of(const ggml_tensor * weights) {
    const Product * product = product_of(weights->type);
    return product && weights->ne[0] % product->block_size == 0 ? product : nullptr;
}

static size_t work_size(const ggml_tensor * op, int threads) {
    return multiplication_work_size(*product_of(op->src[0]), op, threads);
}

static void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    multiply(*product_of(op->src[0]), (const char *) op->src[0]->extra, op, team);
}

const Kernel * product_kernel(const ggml_tensor * op) {
    static const Kernel by_panels = { work_size, compute };
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    // Weights that upstream has repacked are in a buffer of its own.
    const bool readable = !weights->buffer || ggml_backend_buffer_is_host(weights->buffer);
    const bool hinted = op->op == GGML_OP_MUL_MAT && op->op_params[1] != GGML_HINT_NONE;
    if (isa() == Isa::none || !readable || hinted || weights->nb[0] != ggml_type_size(weights->type) ||
        input->type != GGML_TYPE_F32 || input->nb[0] != sizeof(float)) {
        return nullptr;
    }
    return product_of(weights) ? &by_panels : &generic_product;
}

}  // namespace stagemesh::kernels
