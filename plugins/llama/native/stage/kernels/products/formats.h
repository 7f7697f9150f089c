// Weight formats. Each reads one packed block, in runs of 32 weights:
//
//     weight = step(group) * (quant - zero) - floor(group)
//
// `quants(run, i)` gives quants 4i to 4i + 3 of a run, as bytes from 0 to `top`.
#pragma once

#include "blocks.h"

template <typename Layout_, int size_, int group_, int top_, int zero_> struct Format {
    using Layout = Layout_;
    using Stored = typename Layout::Stored;
    static constexpr int size = size_, group = group_, top = top_, zero = zero_;
    static constexpr bool has_floor = zero == 0, has_grid = false, has_multipliers = false;

    Layout packed;
};

constexpr uint32_t every_byte = 0x01010101;

// `count` bits of every word, from bit `from`.
INLINE Words bits(Words x, int from, int count) {
    return shift_right(x, from) & ((1 << count) - 1);
}

// The same of every byte.
INLINE Words byte_bits(Words x, int from, int count) {
    return shift_right(x, from) & ((1 << count) - 1) * every_byte;
}

// From each word, the bytes that those of `places` name. 0x80 gives zero.
INLINE Words pick(Words x, uint32_t places) {
    const uint32_t first_bytes[] = { 0, 4 * every_byte, 8 * every_byte, 12 * every_byte };
    return shuffle(x, repeat(first_bytes) + places);
}

// For each of a word's bits from 4i to 4i + 3, a byte: `set` or `clear`.
INLINE Words by_bits(Words x, int i, Words set, Words clear) {
    const Words chosen = pick(x, i / 2 * every_byte) & 0x08040201u << i % 2 * 4;
    return (Words) ((Bytes) chosen == 0 ? (Bytes) clear : (Bytes) set);
}

// A run in 16 bytes: their low halves, then their high halves.
#define NIBBLES(first_word, i) byte_bits(FIELD(qs, (first_word) + (i) % 4), (i) / 4 * 4, 4)

INLINE Words look_up(const int8_t (&values)[16], int zero, Words nibbles) {
    return shuffle((Words) ((Bytes) repeat(values) + uint8_t(zero)), nibbles);
}

struct Q8_0 : Format<Packed<block_q8_0>, 32, 32, 255, 128> {
    INLINE Floats step(int) const { return load_halves(packed.odd()); }
    INLINE Words quants(int, int i) const { return FIELD(qs, i) ^ 128 * every_byte; }
};

struct Q4_0 : Format<Packed<block_q4_0>, 32, 32, 15, 8> {
    INLINE Floats step(int) const { return load_halves(packed.odd()); }
    INLINE Words quants(int, int i) const { return NIBBLES(0, i); }
};

struct Q4_1 : Format<Packed<block_q4_1>, 32, 32, 15, 0> {
    INLINE Floats step(int) const { return half(packed.word(0, 0), 0); }
    INLINE Floats floor(int) const { return -half(packed.word(0, 0), 1); }
    INLINE Words quants(int, int i) const { return NIBBLES(0, i); }
};

struct Q5_0 : Format<Packed<block_q5_0>, 32, 32, 31, 16> {
    INLINE Floats step(int) const { return load_halves(packed.odd()); }
    INLINE Words quants(int, int i) const {
        return NIBBLES(0, i) | by_bits(FIELD(qh, 0), i, splat(16 * every_byte), splat(0));
    }
};

struct Q5_1 : Format<Packed<block_q5_1>, 32, 32, 31, 0> {
    INLINE Floats step(int) const { return half(packed.word(0, 0), 0); }
    INLINE Floats floor(int) const { return -half(packed.word(0, 0), 1); }
    INLINE Words quants(int, int i) const {
        return NIBBLES(0, i) | by_bits(FIELD(qh, 0), i, splat(16 * every_byte), splat(0));
    }
};

struct MXFP4 : Format<Packed<block_mxfp4>, 32, 32, 24, 12> {
    INLINE Floats step(int) const {  // two to the power of e - 128, which is subnormal for e < 2
        const Words e = load_bytes(packed.odd());
        return (Floats) ((Ints) e < 2 ? (e + 1) << 21 : (e - 1) << 23);
    }
    INLINE Words quants(int, int i) const { return look_up(kvalues_mxfp4, zero, NIBBLES(0, i)); }
};

struct NVFP4 : Format<Packed<block_nvfp4>, 64, 16, 24, 12> {
    INLINE Floats step(size_t group) const {  // an 8-bit float, read as a 16-bit one. Upstream takes NaN for zero.
        const Words scale = bits(FIELD(d, 0), 8 * group, 8);
        return half(scale == 127 ? splat(0) : (scale & 127) << 7, 0) * 128;
    }
    INLINE Words quants(size_t run, int i) const {
        return look_up(kvalues_mxfp4, zero, byte_bits(FIELD(qs, 4 * run + i / 4 * 2 + i % 2), i / 2 % 2 * 4, 4));
    }
};

struct IQ4_NL : Format<Packed<block_iq4_nl>, 32, 32, 255, 128> {
    INLINE Floats step(int) const { return load_halves(packed.odd()); }
    INLINE Words quants(int, int i) const { return look_up(kvalues_iq4nl, zero, NIBBLES(0, i)); }
};

struct IQ4_XS : Format<Packed<block_iq4_xs>, 256, 32, 255, 128> {
    Floats d = half(FIELD(d, 0), 0);

    INLINE Floats step(size_t run) const {
        return d * to_floats((bits(FIELD(scales_l, 0), 4 * run, 4) | bits(FIELD(d, 0), 16 + 2 * run, 2) << 4) - 32);
    }
    INLINE Words quants(size_t run, int i) const { return look_up(kvalues_iq4nl, zero, NIBBLES(4 * run, i)); }
};

struct Q2_K : Format<Packed<block_q2_K>, 256, 16, 3, 0> {
    Floats d = half(packed.word(sizeof(Stored) - 4, 0), 0), dmin = half(packed.word(sizeof(Stored) - 4, 0), 1);

    INLINE Floats step(size_t group) const { return d * to_floats(bits(FIELD(scales, group / 4), group % 4 * 8, 4)); }
    INLINE Floats floor(size_t group) const {
        return dmin * to_floats(bits(FIELD(scales, group / 4), group % 4 * 8 + 4, 4));
    }
    INLINE Words quants(size_t run, int i) const { return byte_bits(FIELD(qs, run / 4 * 8 + i), run % 4 * 2, 2); }
};

// Every 16 quants have a multiplier, and its product with any of them is from -124 to 128.
struct Q3_K : Format<Packed<block_q3_K, true>, 256, 32, 7, 4> {
    static constexpr bool has_multipliers = true;
    static constexpr int multiplied_zero = 124;

    Floats d = load_halves(packed.odd());
    Words scales[4] = { four_scales(0), four_scales(1), four_scales(2), four_scales(3) };

    INLINE Words four_scales(int i) const {
        return byte_bits(FIELD(scales, i % 2), i / 2 * 4, 4) | byte_bits(FIELD(scales, 2), 2 * i, 2) << 4;
    }
    INLINE Floats step(size_t) const { return d; }
    INLINE Shorts multipliers(size_t run) const {
        return (Shorts) pick(scales[run / 2], (0x80018000 + run % 2 * 0x20002)) - 32;
    }
    INLINE Words quants(size_t run, int i) const {
        return byte_bits(FIELD(qs, run / 4 * 8 + i), run % 4 * 2, 2) | byte_bits(FIELD(hmask, i), run, 1) << 2;
    }
};

// Q4_K and Q5_K open with two steps, then eight 6-bit scales and as many minimums.
template <typename Block, int top> struct SixBitScales : Format<Packed<Block>, 256, 32, top, 0> {
    Floats d = half(head(0), 0), dmin = half(head(0), 1);
    Words scales[2] = { byte_bits(head(1), 0, 6), byte_bits(head(3), 0, 4) | byte_bits(head(1), 6, 2) << 4 };
    Words minimums[2] = { byte_bits(head(2), 0, 6), byte_bits(head(3), 4, 4) | byte_bits(head(2), 6, 2) << 4 };

    INLINE Words head(int index) const { return this->packed.word(0, index); }
    INLINE Floats step(size_t run) const { return d * to_floats(bits(scales[run / 4], run % 4 * 8, 8)); }
    INLINE Floats floor(size_t run) const { return dmin * to_floats(bits(minimums[run / 4], run % 4 * 8, 8)); }
};

struct Q4_K : SixBitScales<block_q4_K, 15> {
    INLINE Words quants(size_t run, int i) const { return byte_bits(FIELD(qs, run / 2 * 8 + i), run % 2 * 4, 4); }
};

struct Q5_K : SixBitScales<block_q5_K, 31> {
    INLINE Words quants(size_t run, int i) const {
        return byte_bits(FIELD(qs, run / 2 * 8 + i), run % 2 * 4, 4) | byte_bits(FIELD(qh, i), run, 1) << 4;
    }
};

struct Q6_K : Format<Packed<block_q6_K, true>, 256, 16, 63, 32> {
    Floats d = load_halves(packed.odd());

    INLINE Floats step(size_t group) const {
        return d * to_floats((bits(FIELD(scales, group / 4), group % 4 * 8, 8) ^ 128) - 128);
    }
    INLINE Words quants(size_t run, int i) const {
        return byte_bits(FIELD(ql, run / 4 * 16 + run % 2 * 8 + i), run / 2 % 2 * 4, 4) |
               byte_bits(FIELD(qh, run / 4 * 8 + i), run % 4 * 2, 2) << 4;
    }
};

// Floats are read in runs of eight, and multiply activations that are not rounded.
template <ggml_type type> struct FloatFormat {
    using Layout = Packed<std::conditional_t<type == GGML_TYPE_F32, float, uint16_t>[8]>;
    static constexpr int size = 8;
    static constexpr bool has_grid = false;

    Layout packed;

    INLINE Floats weights(int i) const {
        const Words word = packed.word(0, type == GGML_TYPE_F32 ? i : i / 2);
        return type == GGML_TYPE_F32 ? (Floats) word
               : type == GGML_TYPE_F16 ? half(word, i % 2)
                                       : (Floats) (i % 2 ? word & 0xffff0000 : word << 16);
    }
};
