#include "draw.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>

namespace stagemesh {

constexpr int BLOCK = 64;

// A token that loses by more than this hardly lessens the winner's chance.
constexpr double RIVALRY = 6;

// The likeliest token's weight. Weights are integers, so their sums are exact in any order.
constexpr float unit = 0x1p30f;

// unit * e^x, for x up to 0. It has no branch and no call, so compilers vectorize it.
static uint32_t weight_of(float x) {
    constexpr float rounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
    const float     shifted = x * 1.44269504f + rounder, rest = x - (shifted - rounder) * 0.693147181f;
    float           series  = 1.0f / 720;
    for (const float term : { 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f }) {
        series = series * rest + term;
    }
    uint32_t bits, exponent;
    memcpy(&bits, &series, sizeof bits);
    memcpy(&exponent, &shifted, sizeof exponent);
    bits = (bits + (exponent << 23)) & -uint32_t(x > -30);
    memcpy(&series, &bits, sizeof bits);
    return int32_t(series * unit + 0.5f);
}

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

namespace {

// Independent Gumbel noise for a block of tokens, made from the top down so that its maximum costs
// no more than one token's. Noise is -log of an exponential wait. The least of BLOCK waits is BLOCK
// times shorter and falls to any token alike, and each other token then waits afresh.
class Noise {
  public:
    Noise(uint64_t key, int block) : key(key), first(bits(2 * block + 1)), least(wait(first) / BLOCK) {}

    double most() const { return -std::log(least); }

    double of(llama_token token) const {
        return -std::log(least + (token % BLOCK == int(first % BLOCK) ? 0 : wait(bits(2 * token))));
    }

  private:
    uint64_t bits(uint64_t counter) const { return mix(key + counter * 0x9E3779B97F4A7C15); }

    static double wait(uint64_t bits) { return -std::log(((bits >> 12) + 0.5) * 0x1p-52); }

    const uint64_t key, first;
    const double   least;
};

}  // namespace

// False if no token can be drawn.
bool Draw::find_peaks(const float * given, int count) {
    using Lanes = float __attribute__((vector_size(16)));
    logits      = given;
    n           = count;
    peaks.resize((n + BLOCK - 1) / BLOCK);
    decltype(Lanes{} < Lanes{}) broken = {};
    float                       padded[BLOCK];
    for (size_t block = 0; block < peaks.size(); block++) {
        const float * own = logits + block * BLOCK;
        if (own + BLOCK > logits + n) {
            std::fill(std::copy(own, logits + n, padded), padded + BLOCK, -INFINITY);
            own = padded;
        }
        Lanes peak = Lanes{} - INFINITY, some;
        for (int i = 0; i < BLOCK; i += 4) {
            memcpy(&some, own + i, sizeof some);
            broken |= some != some;
            peak = some > peak ? some : peak;
        }
        peaks[block] = std::max({ peak[0], peak[1], peak[2], peak[3] });
    }
    highest = *std::max_element(peaks.begin(), peaks.end());
    return std::isfinite(highest) && !(broken[0] | broken[1] | broken[2] | broken[3]);
}

void Draw::gather(float least) {
    kept.clear();
    for (int start = 0; start < n; start += BLOCK) {
        for (int id = start; peaks[start / BLOCK] >= least && id < std::min(start + BLOCK, n); id++) {
            if (logits[id] >= least && logits[id] > -INFINITY) {
                kept.push_back({ logits[id], id });
            }
        }
    }
}

// The least likely token that top-k, top-p and min-p leave in. They go by logits before temperature.
Draw::Candidate Draw::last_kept() {
    const Candidate floor = { min_p > 0 ? highest + std::log(std::min(min_p, 1.0f)) : -INFINITY, INT_MAX };
    const auto      mass  = [&] {
        uint64_t sum = 0;
        for (const Candidate & each : kept) {
            sum += weight_of(each.logit - highest);
        }
        return sum;
    };
    uint64_t total = 0;
    if (0 < top_k && top_k < n) {
        // There are k tokens at least as likely as the k-th highest peak.
        std::vector<float> sorted = peaks;
        sorted.resize(std::max<size_t>(sorted.size(), top_k), -INFINITY);
        std::nth_element(sorted.begin(), sorted.begin() + top_k - 1, sorted.end(), std::greater<>());
        gather(sorted[top_k - 1]);
        const size_t count = std::min<size_t>(top_k, kept.size());
        std::partial_sort(kept.begin(), kept.begin() + count, kept.end());
        kept.resize(count);
        total = mass();
    } else if (top_p < 1) {
        for (int start = 0; start < n; start += BLOCK) {
            const int end = peaks[start / BLOCK] > highest - 22 ? std::min(start + BLOCK, n) : start;
            for (int id = start; id < end; id++) {
                total += weight_of(logits[id] - highest);
            }
        }
        // Only the tokens that it takes are sorted, and the first few logits' depth nearly always has them.
        float depth = 3;
        do {
            gather((depth += 3) < 30 ? highest - depth : -INFINITY);
        } while (mass() < top_p * double(total));
        std::sort(kept.begin(), kept.end());
    } else {
        return floor;
    }
    auto last = kept.begin();
    for (uint64_t sum = weight_of(0); last + 1 < kept.end() && (top_p >= 1 || sum < top_p * double(total));) {
        sum += weight_of((++last)->logit - highest);
    }
    return std::min(*last, floor);
}

Draw::Pick Draw::race(Candidate last, llama_pos position) {
    const uint64_t key  = mix(mix(seed) ^ mix(~uint64_t(position)));
    const double   heat = std::max(temperature, 0.0f);
    llama_token    winner = -1;
    double         best = -INFINITY, crowd = 0;  // the sum of e^(score - best)

    const auto enter = [&](int block) {
        if (peaks[block] < last.logit || (!heat && peaks[block] < highest - RIVALRY)) {
            return;
        }
        const Noise  noise(key, block);
        const double luck = heat * noise.most();
        if (peaks[block] - highest + luck < best - RIVALRY) {
            return;
        }
        for (llama_token id = block * BLOCK; id < std::min((block + 1) * BLOCK, n); id++) {
            const double behind = logits[id] - highest;
            if (behind + luck < best - RIVALRY || behind == -INFINITY || last < Candidate{ logits[id], id }) {
                continue;
            }
            const double score = behind + (heat ? heat * noise.of(id) : 0);
            if (score > best) {
                crowd  = crowd * std::exp(best - score);
                best   = score;
                winner = id;
            }
            crowd += std::exp(score - best);
        }
    };
    // The favourite's block goes first, since its score rules out nearly all the others.
    const int favourite = std::find(peaks.begin(), peaks.end(), highest) - peaks.begin();
    enter(favourite);
    for (int block = 0; block < int(peaks.size()); block++) {
        if (block != favourite) {
            enter(block);
        }
    }
    return { winner, float(1 / crowd) };
}

Draw::Pick Draw::pick(const float * given, int count, llama_pos position) {
    if (!find_peaks(given, count)) {
        return { -1, 0 };
    }
    return race(temperature > 0 ? last_kept() : Candidate{ -INFINITY, INT_MAX }, position);
}

void Draw::keep(const float * given, int count, std::vector<llama_token_data> & tokens) {
    tokens.clear();
    if (!find_peaks(given, count)) {
        return;
    }
    const Candidate last = last_kept();
    gather(last.logit);
    for (const Candidate & each : kept) {
        if (!(last < each)) {
            tokens.push_back({ each.id, each.logit, 0 });
        }
    }
}

double Draw::dice(llama_pos position) const {
    return (mix(mix(~seed) ^ mix(position + 1)) >> 11) * 0x1p-53;
}

}  // namespace stagemesh
