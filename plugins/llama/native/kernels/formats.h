// Weight formats. Each reads one block of eight rows, as the file stores them, into half a panel,
// where a vector's lanes are rows: no product then needs a sum across lanes.
#pragma once

#include <type_traits>

#include "avx2.h"
#include "ggml.h"

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {

// Prefetches a range a little at a time. In bursts, the core would stall and then leave memory idle.
struct Lookahead {
    const char * address;
    size_t step;

    INLINE void advance() {
        _mm_prefetch(address, _MM_HINT_T0);
        address += step;
    }
};

// The same block of eight consecutive rows.
struct Rows {
    const char * first;
    size_t stride;
    Lookahead & ahead;

    INLINE void read(size_t offset, __m256i (&x)[4]) const {
        ahead.advance();
        ahead.advance();
        read_eight(first + offset, stride, x);
    }

    INLINE int16_t word(int row, size_t offset) const {
        int16_t value;
        memcpy(&value, first + row * stride + offset, sizeof value);
        return value;
    }

    INLINE __m256 halves(size_t at) const {
        return _mm256_cvtph_ps(_mm_setr_epi16(word(0, at), word(1, at), word(2, at), word(3, at), word(4, at),
                                              word(5, at), word(6, at), word(7, at)));
    }
};

// `count` bits of every byte, from bit `from`, moved to bit `to`.
INLINE __m256i bits(__m256i x, int from, int count, int to = 0) {
    const __m256i moved = from == to  ? x
                          : from > to ? _mm256_srli_epi16(x, from - to)
                                      : _mm256_slli_epi16(x, to - from);
    return _mm256_and_si256(moved, _mm256_set1_epi8(((1 << count) - 1) << to));
}

// Two bytes of every lane, each as the high byte of 16 bits.
INLINE __m256i pick(__m256i x, int first, int second) {
    const __m256i lanes =
        _mm256_setr_epi32(0, 0x04000400, 0x08000800, 0x0c000c00, 0, 0x04000400, 0x08000800, 0x0c000c00);
    return _mm256_shuffle_epi8(x, _mm256_add_epi32(lanes, _mm256_set1_epi32(0x00800080 | first << 8 | second << 24)));
}

// One block of 16 rows, in two halves of eight. A weight is step * scale * (q - zero) - floor * minimum.
template <int size, int group> struct BytePanel {
    __m256i q[size / 4][2];           // four unsigned bytes of each row
    __m256i scales[size / group][2];  // 16 bits, twice
    __m256i minimums[4][2];           // 16 bits for each of two runs of 32 weights
    __m256 step[2], floor[2];
};

struct FloatPanel {
    __m256 weights[32][2];
};

// A `group` of weights shares a scale, and is short enough for its products to fit two 16-bit sums.
template <typename Stored, int size_, int group_, int zero_> struct Format {
    using Block = Stored;
    using Panel = BytePanel<size_, group_>;
    static constexpr int size = size_, group = group_, zero = zero_;
    static constexpr bool has_scales = size == 256, has_minimums = zero == 0;
};

template <ggml_type type> struct Floats {
    using Block = std::conditional_t<type == GGML_TYPE_F32, float, uint16_t>[32];
    using Panel = FloatPanel;
    static constexpr int size = 32, group = 32;

    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        UNROLLED for (size_t part = 0; part < sizeof(Block) / 16; part++) {
            __m256i x[4];
            rows.read(16 * part, x);
            UNROLLED for (int i = 0; i < 4; i++) {
                if constexpr (type == GGML_TYPE_F32) {
                    panel.weights[4 * part + i][half] = _mm256_castsi256_ps(x[i]);
                } else {
                    widen(x[i], panel.weights[8 * part + 2 * i][half], panel.weights[8 * part + 2 * i + 1][half]);
                }
            }
        }
    }

    static INLINE void widen(__m256i pairs, __m256 & first, __m256 & second) {
        if constexpr (type == GGML_TYPE_BF16) {
            first = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
            second = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-65536)));
        } else {
            const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            const __m256i apart =
                _mm256_permute4x64_epi64(_mm256_shuffle_epi8(pairs, _mm256_set_m128i(order, order)), 0xd8);
            first = _mm256_cvtph_ps(_mm256_castsi256_si128(apart));
            second = _mm256_cvtph_ps(_mm256_extracti128_si256(apart, 1));
        }
    }
};

// Its groups fit only because its activations are bounded: see safe_peak_of.
struct Q8_0 : Format<block_q8_0, 32, 16, 128> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        panel.step[half] = rows.halves(offsetof(Block, d));
        UNROLLED for (int part = 0; part < 2; part++) {
            __m256i x[4];
            rows.read(offsetof(Block, qs) + 16 * part, x);
            UNROLLED for (int i = 0; i < 4; i++) {
                panel.q[4 * part + i][half] = _mm256_xor_si256(x[i], _mm256_set1_epi8(-128));
            }
        }
    }
};

struct Q4_0 : Format<block_q4_0, 32, 32, 8> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        panel.step[half] = rows.halves(offsetof(Block, d));
        __m256i x[4];
        rows.read(offsetof(Block, qs), x);
        UNROLLED for (int i = 0; i < 8; i++) {
            panel.q[i][half] = bits(x[i % 4], i / 4 * 4, 4);
        }
    }
};

struct Q5_0 : Format<block_q5_0, 32, 32, 16> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        panel.step[half] = rows.halves(offsetof(Block, d));
        __m256i x[4], high[4];
        rows.read(offsetof(Block, qs), x);
        rows.read(offsetof(Block, qh), high);
        UNROLLED for (int i = 0; i < 8; i++) {
            // The product puts four neighbouring bits at bit 4 of four bytes.
            const __m256i four = _mm256_and_si256(_mm256_srli_epi32(high[0], 4 * i), _mm256_set1_epi32(15));
            const __m256i spread = _mm256_mullo_epi32(four, _mm256_set1_epi32(0x02040810));
            panel.q[i][half] = _mm256_or_si256(bits(x[i % 4], i / 4 * 4, 4), bits(spread, 4, 1, 4));
        }
    }
};

// The 16 bytes that open a block of Q4_K or Q5_K: two steps, then eight 6-bit scales and minimums.
template <int group> INLINE void unpack_scales(Rows rows, BytePanel<256, group> & panel, int half) {
    panel.step[half] = rows.halves(0);
    panel.floor[half] = rows.halves(2);
    __m256i x[4];
    rows.read(0, x);
    const __m256i scales[] = { bits(x[1], 0, 6), _mm256_or_si256(bits(x[3], 0, 4), bits(x[1], 6, 2, 4)) };
    const __m256i minimums[] = { bits(x[2], 0, 6), _mm256_or_si256(bits(x[3], 4, 4), bits(x[2], 6, 2, 4)) };
    UNROLLED for (int i = 0; i < 256 / group; i++) {
        const int run = i * group / 32;
        panel.scales[i][half] = _mm256_srli_epi16(pick(scales[run / 4], run % 4, run % 4), 8);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        panel.minimums[i][half] = _mm256_srli_epi16(pick(minimums[i / 2], i % 2 * 2, i % 2 * 2 + 1), 8);
    }
}

struct Q4_K : Format<block_q4_K, 256, 32, 0> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        unpack_scales(rows, panel, half);
        UNROLLED for (int part = 0; part < 8; part++) {
            __m256i x[4];
            rows.read(offsetof(Block, qs) + 16 * part, x);
            UNROLLED for (int i = 0; i < 8; i++) {
                panel.q[part / 2 * 16 + i / 4 * 8 + part % 2 * 4 + i % 4][half] = bits(x[i % 4], i / 4 * 4, 4);
            }
        }
    }
};

struct Q5_K : Format<block_q5_K, 256, 16, 0> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        unpack_scales(rows, panel, half);
        UNROLLED for (int side = 0; side < 2; side++) {
            __m256i x[4], high[4];
            rows.read(offsetof(Block, qh) + 16 * side, high);
            UNROLLED for (int run = 0; run < 8; run++) {
                if (run % 2 == 0) {
                    rows.read(offsetof(Block, qs) + 16 * (run + side), x);
                }
                UNROLLED for (int i = 0; i < 4; i++) {
                    panel.q[8 * run + 4 * side + i][half] =
                        _mm256_or_si256(bits(x[i], run % 2 * 4, 4), bits(high[i], run, 1, 4));
                }
            }
        }
    }
};

struct Q6_K : Format<block_q6_K, 256, 16, 32> {
    static INLINE void unpack(Rows rows, Panel & panel, int half) {
        panel.step[half] = rows.halves(offsetof(Block, d));
        __m256i x[4], high[4];
        rows.read(offsetof(Block, scales), x);
        UNROLLED for (int i = 0; i < 16; i++) {
            panel.scales[i][half] = _mm256_srai_epi16(pick(x[i / 4], i % 4, i % 4), 8);
        }
        for (int part = 0; part < 4; part++) {
            rows.read(offsetof(Block, qh) + 16 * part, high);
            UNROLLED for (int side = 0; side < 2; side++) {
                rows.read(offsetof(Block, ql) + part / 2 * 64 + 32 * side + part % 2 * 16, x);
                UNROLLED for (int i = 0; i < 8; i++) {
                    const int run = i / 4 * 2 + side;
                    panel.q[part / 2 * 32 + 8 * run + part % 2 * 4 + i % 4][half] =
                        _mm256_or_si256(bits(x[i % 4], i / 4 * 4, 4), bits(high[i % 4], 2 * run, 2, 4));
                }
            }
        }
    }
};

}  // namespace stagemesh::kernels
END_TARGET
