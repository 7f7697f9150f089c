// Weights that are packed once, at load, so that a product need not pack them as it reads them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ggml.h"

namespace stagemesh::kernels {

// The packed copies hang from the tensors' `extra`. Their `data` stays valid, so any other op still
// reads the file's bytes, but products never touch it again.
class Panels {
  public:
    // Is told of each range of a tensor's data as soon as it is packed, from any thread.
    using Packed = std::function<void(char * data, size_t bytes)>;

    Panels() = default;
    Panels(const std::vector<ggml_tensor *> & tensors, int threads, const Packed & packed);

  private:
    std::shared_ptr<void> memory;
};

}  // namespace stagemesh::kernels
