// Which kernel takes a product.
#include "../isa.h"
#include "../kernels.h"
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

const ggml_tensor * holder_of_panels(const ggml_tensor * weights) {
    const ggml_tensor * base = weights->view_src;
    const bool same_rows = base && base->ne[0] == weights->ne[0] && base->nb[1] == weights->nb[1] &&
                           base->nb[2] == weights->nb[2] && base->ne[2] == weights->ne[2] && weights->ne[3] == 1;
    return same_rows && weights->view_offs % panel_bytes(weights) == 0 ? base : weights;
}

static void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const ggml_tensor *weights = op->src[0], *holder = holder_of_panels(weights);
    const char * packed = (const char *) holder->extra;
    multiply(*product_of(weights), packed && holder != weights ? packed + weights->view_offs : packed, op, team);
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
