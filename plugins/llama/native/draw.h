// The last step of sampling: top-p, min-p, temperature and the random draw, with upstream's meaning.
// Upstream's own steps call expf on the whole vocabulary, and sort it, for each verified token.
#pragma once

#include "llama.h"

#include <random>
#include <vector>

namespace stagemesh {

class Draw {
  public:
    Draw(float temperature, float top_p, float min_p, uint64_t seed) :
        temperature(temperature), top_p(top_p), min_p(min_p), seed(seed) {}

    // A step for a chain, which must not outlive this.
    llama_sampler * step();

    // Starts that position's own random numbers, so that drafts, batching and failover change no draw.
    void move_to(llama_pos position);

  private:
    void     apply(llama_token_data_array & candidates);
    void     keep_nucleus(llama_token_data_array & candidates, float highest);
    uint64_t weigh(const llama_token_data_array & candidates, float highest, float divisor);

    const float           temperature, top_p, min_p;
    const uint64_t        seed;
    std::mt19937_64       generator;
    std::vector<uint32_t> weights;
};

}  // namespace stagemesh
