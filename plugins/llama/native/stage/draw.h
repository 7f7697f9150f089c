// The last step of sampling: top-k, top-p, min-p, temperature and the draw, with upstream's meaning.
//
// The draw is a race. Each token's score is its logit plus temperature times Gumbel noise, and the
// highest wins, which gives each token its softmax share. The noise depends only on the seed, the
// position and the token. So drafts, batching and failover change no draw, and a drafter that runs
// the same race on its own logits picks the model's token nearly as often as anything could.
#pragma once

#include "llama.h"

#include <vector>

namespace stagemesh {

class Draw {
  public:
    struct Pick {
        llama_token token;   // -1 if a logit is NaN or +inf, or if all are -inf
        float       chance;  // that it would also win on a similar model's logits, from 0 to 1
    };

    Draw(float temperature, int top_k, float top_p, float min_p, uint64_t seed) :
        temperature(temperature), top_k(top_k), top_p(top_p), min_p(min_p), seed(seed) {}

    // The token at `position`. A logit of -inf bans its token.
    Pick pick(const float * logits, int n, llama_pos position);

    // Only the filters: the tokens that they leave in. None if no token can be drawn.
    void keep(const float * logits, int n, std::vector<llama_token_data> & tokens);

    // From 0 to 1. Like the race it depends on the seed and the position alone, but not on the same bits.
    double dice(llama_pos position) const;

    // How many of the highest logits decide it. 0 if they are many.
    int candidates() const { return temperature <= 0 ? 1 : top_k > 0 && top_k <= 256 ? top_k : 0; }

  private:
    struct Candidate {
        float       logit;
        llama_token id;

        bool operator<(const Candidate & other) const {  // likelier
            return logit > other.logit || (logit == other.logit && id < other.id);
        }
    };

    bool      find_peaks(const float * given, int count);
    void      gather(float least);
    Candidate last_kept();
    Pick      race(Candidate last, llama_pos position);

    const float    temperature;
    const int      top_k;
    const float    top_p, min_p;
    const uint64_t seed;

    const float *          logits = nullptr;
    int                    n      = 0;
    float                  highest = 0;
    std::vector<float>     peaks;  // each block's highest logit, by which most blocks are passed over
    std::vector<Candidate> kept;
};

}  // namespace stagemesh
