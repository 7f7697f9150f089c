// A run of one token's activations. For quantized weights they are rounded to 8 bits, with a step
// for every 32: as finely as upstream rounds them for any type.
#pragma once

// Adding an integer of under 22 bits to this float's bits adds the same to its value. A sum that
// starts from them is therefore a float already, and needs no instruction to convert it.
constexpr float integer_base = 0x1.8p23f;
constexpr uint32_t integer_base_bits = 0x4b400000;

// What a run keeps of the sum of each group's values.
enum class Kept {
    start,  // what the group's products start from, which takes away the zero point's share
    sum,    // itself, for a floor to multiply
    share,  // the zero point's share alone, negated, in 16 bits
};

// A run has one or two groups of weights, and `zero` is the quant that stands for zero. If `wide`,
// values take 16 bits, and of every four the even ones come first.
template <int groups, int zero, Kept kept, bool wide> struct Rounded {
    static constexpr int size = 32;

    std::conditional_t<wide, int16_t, int8_t> q[size];
    float step;
    std::conditional_t<kept == Kept::sum, float, std::conditional_t<kept == Kept::start, uint32_t, int16_t>> sums[groups];

    INLINE void set(const float * __restrict x) {
        int32_t peak_bits = 0;  // as integers, NaN is the largest, and so reaches the result
#pragma GCC unroll 1
        for (int i = 0; i < size; i++) {
            peak_bits = std::max(peak_bits, load<int32_t>(x + i) & 0x7fffffff);
        }
        const float peak = load<float>(&peak_bits), factor = peak > 1e-30f ? 127 / peak : 0;
        step = peak * (1.0f / 127);
        int32_t values[size];
#pragma GCC unroll 1
        for (int i = 0; i < size; i++) {
            const float rounded = __builtin_fmaf(x[i], factor, integer_base);
            values[i] = load<uint32_t>(&rounded) - integer_base_bits;
        }
#pragma GCC unroll 1
        for (int i = 0; i < size; i++) {
            q[i] = values[i];
        }
        if constexpr (wide) {
            UNROLLED for (int i = 0; i < size; i += 2 * lanes) {
                const uint8_t order[] = { 0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15 };
                const Words sorted = shuffle(load<Words>(q + i), repeat(order));
                memcpy(q + i, &sorted, sizeof sorted);
            }
        }
        UNROLLED for (int group = 0; group < groups; group++) {
            uint32_t sum = 0;
#pragma GCC unroll 1
            for (int i = 0; i < size / groups; i++) {
                sum += values[size / groups * group + i];
            }
            if constexpr (kept == Kept::sum) {
                sums[group] = step * int32_t(sum);
            } else {
                sums[group] = (kept == Kept::start ? integer_base_bits : 0) - zero * sum;
            }
        }
    }
};

struct Unrounded {
    static constexpr int size = 8;

    float values[size];

    INLINE void set(const float * x) { memcpy(values, x, sizeof values); }
};

template <typename Input> void store(const float * x, int64_t runs, char * stored, size_t stride) {
    for (; runs > 0; runs--, x += Input::size, stored += stride) {
        ((Input *) stored)->set(x);
    }
}

template <size_t bytes> void copy(const char * x, int64_t runs, char * stored, size_t stride) {
    for (; runs > 0; runs--, x += bytes, stored += stride) {
        memcpy(stored, x, bytes);
    }
}
