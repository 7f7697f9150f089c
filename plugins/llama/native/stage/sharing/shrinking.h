// Builds the nodes that compute one run of a divided node's units.
#pragma once

#include "share.h"

#include <tuple>

namespace stagemesh {

class Shrinker {
  public:
    Shrinker(ggml_context * context, const Division & division, const Share & share) :
        context(context), division(division), share(share) {}

    // Of a divided node, or of a view of one. Its sources' shares are made too, once for each run.
    ggml_tensor * of(ggml_tensor * tensor, Run run);

    // Any share that was made of it.
    ggml_tensor * made_of(const ggml_tensor * tensor) const;

  private:
    ggml_tensor * view(ggml_tensor * tensor, Run run);
    ggml_tensor * node(ggml_tensor * tensor, Run run);
    ggml_tensor * rows(const ggml_tensor * matrix, const Origin & origin, Run run);
    ggml_tensor * take(ggml_tensor * whole, const Pattern & pattern, Run run, bool strided);

    ggml_context *   context;
    const Division & division;
    const Share &    share;

    std::map<std::tuple<const ggml_tensor *, int64_t, int64_t>, ggml_tensor *> made;
};

}  // namespace stagemesh
