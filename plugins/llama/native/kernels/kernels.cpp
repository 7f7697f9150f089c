#include "kernels.h"

#include "ggml-backend.h"
#include "ops.h"

namespace stagemesh::kernels {

static bool installed, vnni_allowed = true;

#ifdef __x86_64__

static bool has_avx2() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_vnni() {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
}

static const Kernel * product(ggml_type weight) {
    const Kernel * faster = vnni_allowed && has_vnni() ? vnni_product(weight) : nullptr;
    return faster ? faster : has_avx2() ? avx2_product(weight) : nullptr;
}

static const Kernel * floats(const ggml_tensor * op) {
    return vnni_allowed && has_vnni() ? avx512_floats(op) : has_avx2() ? avx2_floats(op) : nullptr;
}

#else

static bool has_avx2() { return false; }
static bool has_vnni() { return false; }
static const Kernel * product(ggml_type) { return nullptr; }
static const Kernel * floats(const ggml_tensor *) { return nullptr; }

#endif

static bool is_plain_product(const ggml_tensor * op) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const bool repacked = weights->extra || (weights->view_src && weights->view_src->extra);
    const bool hinted = op->op == GGML_OP_MUL_MAT && op->op_params[1] != GGML_HINT_NONE;
    return !repacked && !hinted && weights->ne[1] >= panel_rows && weights->ne[0] % 32 == 0 &&
           weights->nb[0] == ggml_type_size(weights->type) && input->type == GGML_TYPE_F32 &&
           input->nb[0] == sizeof(float);
}

static const Kernel * kernel_for(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: return is_plain_product(op) ? product(op->src[0]->type) : floats(op);
        default: return floats(op);
    }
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
    set(on ? &hooks : nullptr);
    installed = on;
}

bool allow_vnni(bool allowed) {
    vnni_allowed = allowed;
    return has_vnni();
}

bool multiplies(ggml_type weight) {
    return installed && product(weight);
}

bool attends() {
    return installed && has_avx2();
}

}  // namespace stagemesh::kernels
