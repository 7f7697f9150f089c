#include "kernels.h"

#include <cstdlib>

#include "ggml-backend.h"
#include "isa.h"
#include "ops.h"
#include "products/generic.h"
#include "products/multiplication.h"

namespace stagemesh::kernels {

static bool installed;

static const Kernel * floats([[maybe_unused]] const ggml_tensor * op) {
#if defined(__x86_64__)
    return isa() >= Isa::avx512 ? avx512_floats(op) : isa() >= Isa::avx2 ? avx2_floats(op) : nullptr;
#elif defined(__aarch64__)
    return isa() == Isa::neon ? neon_floats(op) : nullptr;
#else
    return nullptr;
#endif
}

static bool is_product(const ggml_tensor * op) {
    return op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID;
}

const Kernel * kernel_for(const ggml_tensor * op) {
    const Kernel * product = is_product(op) ? product_kernel(op) : nullptr;
    return product ? product : floats(op);
}

static bool work_size(const ggml_tensor * op, int threads, size_t * size) {
    const Kernel * kernel = kernel_for(op);
    if (kernel) {
        *size = kernel->work_size(op, threads);
    }
    return kernel;
}

static bool compute(ggml_tensor * op, const ggml_cpu_team * team) {
    const Kernel * kernel = kernel_for(op);
    if (kernel) {
        kernel->compute(op, *team);
    }
    return kernel;
}

void install(bool on) {
    static const ggml_cpu_kernels hooks = { work_size, compute };
    const auto backend = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    const auto set =
        (ggml_backend_cpu_set_kernels_t) ggml_backend_reg_get_proc_address(backend, "ggml_backend_cpu_set_kernels");
    cpu_traits = (decltype(cpu_traits)) ggml_backend_reg_get_proc_address(backend, "ggml_get_type_traits_cpu");
    const char * cap = getenv("STAGEMESH_ISA");
    cap_isa(cap ? cap : "");
    set(on ? &hooks : nullptr);
    installed = on;
}

bool reads_panels(const ggml_tensor * op) {
    if (!installed || !is_product(op) || !product_kernel(op)) {
        return false;
    }
    const ggml_tensor * weights = op->src[0];
    return product_of(weights) && count_panels(weights) * panel_rows <= weights->ne[1] + weights->ne[1] / 32;
}

bool rounds(const ggml_tensor * op) {
    return installed && is_product(op) && product_kernel(op) && product_of(op->src[0]) && ggml_is_quantized(op->src[0]->type);
}

bool available() {
    return installed && isa() != Isa::none;
}

bool computes(const ggml_tensor * op) {
    return installed && kernel_for(op);
}

}  // namespace stagemesh::kernels
