#pragma once

#include "ggml-backend.h"

namespace stagemesh {

ggml_backend_dev_t device_named(const char * name);

inline bool is_cpu(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
}

}  // namespace stagemesh
