// Every kernel on floats, for the instruction set of the file that includes this.
#pragma once

#include "attention.h"
#include "recurrent.h"
#include "rows.h"

namespace stagemesh::kernels {
namespace {

const Kernel * float_kernel(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_FLASH_ATTN_EXT: return attention::kernel(op);
        case GGML_OP_GATED_DELTA_NET: return delta_net::kernel(op);
        case GGML_OP_SSM_SCAN: return scan::kernel(op);
        case GGML_OP_SSM_CONV: return convolution::kernel(op);
        case GGML_OP_RMS_NORM: return rms_norm::kernel(op);
        case GGML_OP_MUL: return weighting::kernel(op);
        case GGML_OP_GLU: return clamped_gate::kernel(op);
        case GGML_OP_UNARY: return gelu::kernel(op);
        case GGML_OP_MUL_MAT: return hadamard::kernel(op);
        case GGML_OP_TOP_K: return top_k::kernel(op);
        case GGML_OP_ARGSORT: return ranking::kernel(op);
        default: return nullptr;
    }
}

}  // namespace
}  // namespace stagemesh::kernels
