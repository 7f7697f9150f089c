// Which experts a layer's tokens are routed to, and a guess at those of the next layer.
#pragma once

#include "ggml-cpu-kernels.h"

#include <cstdint>
#include <vector>

namespace stagemesh {

// For each expert, 1 more than the last of the product's tokens that is routed to it, or 0.
std::vector<int32_t> last_tokens(const ggml_tensor * product);

// The weights whose product with a layer's input decides where it is routed. NULL if there are none on the CPU.
const ggml_tensor * router_of(const ggml_tensor * product);

// A token's state changes little from one layer to the next. So the next layer's router is asked early,
// with this layer's input. A wrong guess costs a read, and never changes what is computed.
class Guesser {
  public:
    // Every thread of the team calls it. The first gets the experts, the likeliest first.
    std::vector<int32_t> guess(const ggml_tensor * router, const ggml_tensor * product, const ggml_cpu_team & team);

  private:
    std::vector<float> scores;
    std::vector<char>  work;
};

}  // namespace stagemesh
