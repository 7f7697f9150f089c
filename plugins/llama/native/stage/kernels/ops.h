// The kernels, as kernels.cpp sees them.
#pragma once

#include "ggml-cpu-kernels.h"

namespace stagemesh::kernels {

struct Kernel {
    size_t (*work_size)(const ggml_tensor * op, int threads);
    void (*compute)(ggml_tensor * op, const ggml_cpu_team & team);
};

// Each gives NULL for what it leaves to upstream, and never decides by the window's width.
const Kernel * kernel_for(const ggml_tensor * op);
const Kernel * product_kernel(const ggml_tensor * op);
const Kernel * avx2_floats(const ggml_tensor * op);
const Kernel * avx512_floats(const ggml_tensor * op);
const Kernel * neon_floats(const ggml_tensor * op);

}  // namespace stagemesh::kernels
