// RAM for caches that is taken as it fills. llama.cpp zeroes a cache when it makes it, which would
// otherwise bring gigabytes into memory for a context that may never be used.
#pragma once

#include "ggml-backend.h"

namespace stagemesh {

// Stands in for the CPU while caches are made. Its buffers are the CPU's own.
ggml_backend_dev_t lazy_ram();

}  // namespace stagemesh
