#include "draw.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace stagemesh {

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

static bool likelier(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

static void drop_below(llama_token_data_array & candidates, float least) {
    const auto unlikely = [&](const llama_token_data & each) { return each.logit < least; };
    candidates.size     = std::remove_if(candidates.data, candidates.data + candidates.size, unlikely) - candidates.data;
}

llama_sampler * Draw::step() {
    static llama_sampler_i interface = [] {
        llama_sampler_i own = {};
        own.apply = [](llama_sampler * self, llama_token_data_array * all) { ((Draw *) self->ctx)->apply(*all); };
        return own;
    }();
    return llama_sampler_init(&interface, this);
}

void Draw::move_to(llama_pos position) {
    std::seed_seq key{ uint32_t(seed), uint32_t(seed >> 32), uint32_t(position) };
    generator.seed(key);
}

uint64_t Draw::weigh(const llama_token_data_array & candidates, float highest, float divisor) {
    weights.resize(candidates.size);
    std::transform(candidates.data, candidates.data + candidates.size, weights.begin(),
                   [=](const llama_token_data & each) { return weight_of((each.logit - highest) / divisor); });
    return std::accumulate(weights.begin(), weights.end(), uint64_t(0));
}

// The fewest tokens that have top_p of the probability, before temperature.
void Draw::keep_nucleus(llama_token_data_array & candidates, float highest) {
    const uint64_t total = weigh(candidates, highest, 1);
    // Tokens are sorted one band of logits at a time, since the first few bands nearly always suffice.
    llama_token_data *kept = candidates.data, *const end = kept + candidates.size;
    uint64_t          sum  = 0;
    for (float depth = 6; kept < end && (!sum || sum < top_p * double(total)); depth += 3) {
        const float        least = depth < 30 ? highest - depth : -INFINITY;
        llama_token_data * band  = std::partition(kept, end, [&](const auto & each) { return each.logit >= least; });
        std::sort(kept, band, likelier);
        while (kept < band && (!sum || sum < top_p * double(total))) {
            sum += weight_of(kept++->logit - highest);
        }
    }
    candidates.size = kept - candidates.data;
}

void Draw::apply(llama_token_data_array & candidates) {
    float highest       = -INFINITY;
    candidates.selected = 0;
    for (size_t i = 0; i < candidates.size; i++) {
        if (candidates.data[i].logit > highest) {
            highest             = candidates.data[i].logit;
            candidates.selected = i;
        }
    }
    if (temperature <= 0 || !std::isfinite(highest)) {
        return;
    }
    if (top_p < 1) {
        keep_nucleus(candidates, highest);
    }
    if (min_p > 0) {
        drop_below(candidates, highest + std::log(min_p));
    }
    // A fraction of the total, so that logits which differ only by rounding nearly always draw alike.
    uint64_t ticket = __uint128_t(generator()) * weigh(candidates, highest, temperature) >> 64;
    for (candidates.selected = 0; ticket >= weights[candidates.selected]; candidates.selected++) {
        ticket -= weights[candidates.selected];
    }
}

}  // namespace stagemesh
