#include "ggml-cpp.h"
#include "isa.h"
#include "products/panels.h"
#include "support.h"

extern "C" {
#include "include/kernels.h"
}

using namespace stagemesh;

static ggml_context_ptr small_context() {
    return ggml_context_ptr(ggml_init({ 16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true }));
}

static ggml_tensor * wrap(ggml_context * context, const sm_tensor & given) {
    if (!given.data) {
        return nullptr;
    }
    ggml_tensor * tensor = ggml_new_tensor(context, (ggml_type) given.type, 4, given.shape);
    tensor->data = given.data;
    return tensor;
}

static bool run(ggml_context * context, ggml_tensor * op, int threads, float * output) {
    op->data = output;
    ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, op);
    const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    const auto backend = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu.get()));
    ((ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(backend, "ggml_backend_set_n_threads"))(cpu.get(),
                                                                                                              threads);
    if (ggml_backend_graph_compute(cpu.get(), graph) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error(with_logged_errors("the op failed"));
    }
    return true;
}

const char * sm_isa() {
    return kernels::name_of(kernels::isa());
}

bool sm_multiply(sm_tensor weights, sm_tensor input, sm_tensor experts, bool packed, int32_t threads, float * output) {
    return guarded([&] {
        const auto owner = small_context();
        ggml_context * c = owner.get();
        ggml_tensor *a = wrap(c, weights), *b = wrap(c, input), *ids = wrap(c, experts);
        const auto panels = packed ? kernels::Panels({ a }, threads, [](char *, size_t) {}) : kernels::Panels();
        return run(c, ids ? ggml_mul_mat_id(c, a, b, ids) : ggml_mul_mat(c, a, b), threads, output);
    });
}

bool sm_attend(sm_tensor q, sm_tensor k, sm_tensor v, sm_tensor mask, sm_tensor cells, sm_tensor sinks, float scale,
               float max_bias, float softcap, int32_t threads, float * output) {
    return guarded([&] {
        const auto owner = small_context();
        ggml_context * c = owner.get();
        const auto by_head = [&](const sm_tensor & given) { return ggml_permute(c, wrap(c, given), 0, 2, 1, 3); };
        ggml_tensor * op = ggml_flash_attn_ext_rows(c, by_head(q), by_head(k), by_head(v), wrap(c, mask),
                                                    wrap(c, cells), scale, max_bias, softcap);
        ggml_flash_attn_ext_add_sinks(op, wrap(c, sinks));
        return run(c, op, threads, output);
    });
}

bool sm_apply(const char * name, const sm_tensor * sources, int32_t threads, float * output) {
    return guarded([&] {
        const auto owner = small_context();
        ggml_context * c = owner.get();
        const auto s = [&](int i) { return wrap(c, sources[i]); };
        const auto is = [&](ggml_op op) { return std::string(name) == ggml_op_name(op); };
        ggml_tensor * op = is(GGML_OP_GATED_DELTA_NET) ? ggml_gated_delta_net(c, s(0), s(1), s(2), s(3), s(4), s(5), 1)
                           : is(GGML_OP_SSM_SCAN)      ? ggml_ssm_scan(c, s(0), s(1), s(2), s(3), s(4), s(5), s(6), 1)
                           : is(GGML_OP_SSM_CONV)      ? ggml_ssm_conv(c, s(0), s(1))
                           : is(GGML_OP_RMS_NORM)      ? ggml_rms_norm(c, s(0), 1e-5f)
                           : is(GGML_OP_MUL)           ? ggml_mul(c, s(0), s(1))
                           : is(GGML_OP_GLU)           ? ggml_swiglu_oai(c, s(0), s(1), 1.702f, 7)
                           : is(GGML_OP_UNARY)         ? ggml_gelu(c, s(0))
                           : is(GGML_OP_TOP_K)         ? ggml_top_k(c, s(0), sources[0].shape[0] / 4)
                           : is(GGML_OP_ARGSORT)       ? ggml_argsort(c, s(0), s(1) ? GGML_SORT_ORDER_ASC : GGML_SORT_ORDER_DESC)
                           : is(GGML_OP_MUL_MAT)       ? ggml_mul_mat(c, s(0), s(1))
                                                       : throw std::runtime_error(std::string("no kernel is for ") + name);
        if (op->op == GGML_OP_MUL_MAT) {
            ggml_mul_mat_set_hint(op, GGML_HINT_SRC0_IS_HADAMARD);
        }
        return run(c, op, threads, output);
    });
}
