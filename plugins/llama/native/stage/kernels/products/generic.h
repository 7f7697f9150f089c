// Products of weights that have no format here. Each output is one of upstream's dot products, whatever
// the width. It is as fast as upstream for one token, and its bits depend on how ggml was built.
#pragma once

#include "../ops.h"
#include "ggml-cpu.h"

namespace stagemesh::kernels {

// The CPU backend's `ggml_get_type_traits_cpu`. It is loaded at run time, and so is found by name.
inline decltype(&ggml_get_type_traits_cpu) cpu_traits;

extern const Kernel generic_product;

}  // namespace stagemesh::kernels
