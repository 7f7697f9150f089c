// The CPU's threads, for the life of a stage. Without OpenMP, as on a Mac, ggml would otherwise start
// and join them all for every graph.
#pragma once

#include "ggml-backend.h"
#include "ggml-cpu.h"

#include <memory>

namespace stagemesh {

using Threads = std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool *)>;

inline Threads start_threads(int count) {
    ggml_backend_reg_t     cpu    = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    ggml_threadpool_params params = ggml_threadpool_params_default(count);
    params.poll                   = 1;  // idle ones would spin on the cores that a draft model needs next
    return { reinterpret_cast<decltype(ggml_threadpool_new) *>(ggml_backend_reg_get_proc_address(cpu, "ggml_threadpool_new"))(&params),
             reinterpret_cast<decltype(ggml_threadpool_free) *>(ggml_backend_reg_get_proc_address(cpu, "ggml_threadpool_free")) };
}

}  // namespace stagemesh
