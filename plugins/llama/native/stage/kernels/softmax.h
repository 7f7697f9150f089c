// Attention's masks, and its scores turned into weights. Scores are kept in units of ln 2.
#pragma once

#include "cells.h"

namespace stagemesh::kernels {
namespace {

// What one token adds to each column's score: minus infinity where it must not look.
struct Mask {
    static constexpr ggml_fp16_t hidden = 0xfc00;

    const ggml_fp16_t * values;  // NULL for zeros
    const int32_t * list;        // a negative entry is padding
    int64_t columns;
    Span seen;   // covers the tiles with a visible column
    Span clear;  // tiles among those to which it adds nothing

    static Mask of(const ggml_fp16_t * values, const int32_t * list, int64_t columns) {
        Mask mask = { values, list, columns, { 0, (columns + tile_cells - 1) / tile_cells }, {} };
        Span &seen = mask.seen, &clear = mask.clear;
        while (seen.size() && mask.is_all(seen.end - 1, hidden)) {
            seen.end--;
        }
        while (seen.size() && mask.is_all(seen.begin, hidden)) {
            seen.begin++;
        }
        for (clear.begin = seen.begin; clear.begin < seen.end && !mask.is_clear(clear.begin);) {
            clear.begin++;
        }
        for (clear.end = clear.begin; clear.end < seen.end && mask.is_clear(clear.end);) {
            clear.end++;
        }
        seen = seen.size() ? seen : Span{};
        return mask;
    }

    INLINE bool is_whole(int64_t tile) const { return (tile + 1) * tile_cells <= columns; }

    INLINE bool is_all(int64_t tile, ggml_fp16_t value) const {
        if (!values || !is_whole(tile)) {
            return !values && value == 0;
        }
        Ints other = {};
        UNROLLED for (int i = 0; i < tile_cells; i += 2 * lanes) {
            other |= load<Ints>(values + tile * tile_cells + i) ^ (int32_t) (value * 0x10001u);
        }
        return !any(other);
    }

    INLINE bool is_clear(int64_t tile) const {
        if (!is_whole(tile) || !is_all(tile, 0)) {
            return false;
        }
        Ints signs = {};
        for (int i = 0; list && i < tile_cells; i += lanes) {
            signs |= load<Ints>(list + tile * tile_cells + i);
        }
        return !any(signs >> 31);
    }

    INLINE Floats from(int64_t first) const {
        if (first + lanes > columns) {
            ggml_fp16_t last[lanes];
            for (int64_t i = first; i < first + lanes; i++) {
                last[i - first] = i >= columns || (list && list[i] < 0) ? hidden : values ? values[i] : 0;
            }
            return from_halves(last);
        }
        const Floats added = values ? from_halves(values + first) : Floats{};
        return list ? load<Ints>(list + first) < 0 ? splat(-INFINITY) : added : added;
    }
};

// Heads mostly share a token's mask, so a thread reads each once.
class Masks {
  public:
    const Mask & of(int64_t token, const ggml_fp16_t * values, const int32_t * list, int64_t columns) {
        Mask & mask = known[token % std::size(known)];
        if (mask.values != values || mask.list != list || mask.columns != columns) {
            mask = Mask::of(values, list, columns);
        }
        return mask;
    }

  private:
    Mask known[512] = {};
};

INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats power = power_of_two<0>(smaller(splat(100), x * (2 * log2_e)));
    return (power - 1) / (power + 1);
}

struct Softmax {
    // The largest weight is 2 to this. Rounded to integers, four of them add up within 32 bits.
    static constexpr int shift = 28;

    float scale, max_bias, cap;

    explicit Softmax(const ggml_tensor * op) { memcpy((void *) this, op->op_params, sizeof *this); }

    float query_factor() const { return cap ? scale / cap : scale * log2_e; }

    // What a head multiplies the mask by, which is ALiBi's slope.
    float mask_factor(int64_t head, int64_t heads) const {
        if (max_bias <= 0) {
            return log2_e;
        }
        const int whole = 1 << (int) std::log2(heads);
        return log2_e * std::exp2(-max_bias / whole * (head < whole ? head + 1 : head - whole + 0.5f));
    }

    __attribute__((noinline)) void adjust(float * products, const Mask & mask, float factor, int64_t tile) const {
        for (int i = 0; i < tile_cells; i += lanes) {
            const Floats added = mask.from(tile * tile_cells + i);
            const Floats x = cap ? hyperbolic_tangent(load(products + i)) * (cap * log2_e) : load(products + i);
            store(products + i, added == -INFINITY ? added : fused(added, splat(factor), x));
        }
    }

    // Turns a tile of a row's products into scores, and raises `peaks` to them.
    INLINE void score(float * products, const Mask & mask, float factor, int64_t tile, float * peaks) const {
        if (cap || !mask.clear.has(tile)) {
            adjust(products, mask, factor, tile);
        }
        Floats peak = load(peaks);
        UNROLLED for (int i = 0; i < tile_cells; i += lanes) {
            peak = larger(load(products + i), peak);
        }
        store(peaks, peak);
    }

    // A sum of weights in integers, which no order changes. Each lane is split in two, to have room.
    struct Total {
        Ints high, low;

        float value() const {
            int64_t sum = 0;
            for (int i = 0; i < lanes; i++) {
                sum += ((int64_t) high[i] << 15) + low[i];
            }
            return sum;
        }
    };

    static INLINE void weigh(const float * scores, float peak, float * weights, Total & total) {
        UNROLLED for (int first = 0; first < tile_cells; first += 4 * lanes) {
            Ints sum = {};
            UNROLLED for (int i = first; i < first + 4 * lanes; i += lanes) {
                const Floats weight = power_of_two<shift>(load(scores + i) - peak);
                store(weights + i, weight);
                sum += rounded(weight);
            }
            total.high += sum >> 15;
            total.low += sum & 0x7fff;
        }
    }
};

}  // namespace
}  // namespace stagemesh::kernels
