// The formats of under four bits. Their quants come from a `grid`, four or eight for each of a run's
// `index(run, j)`, and `quants` finishes the four bytes that it is given from there.
#pragma once

#include "formats.h"

// Entries are loaded one by one. On most CPUs the instructions that gather are slower.
template <size_t... lane> INLINE Words entries(const uint32_t * grid, const uint32_t * at, std::index_sequence<lane...>) {
    return Words{ grid[at[lane]]... };
}

template <size_t... n> INLINE Words entries(const uint64_t * grid, const uint32_t * at, std::index_sequence<n...>) {
    return (Words) Longs{ grid[at[n / 2 * 4 + n % 2]]... };
}

template <typename Format> INLINE void load_grid(const Format & format, size_t run, Words * bytes) {
    constexpr int count = 32 / sizeof *Format::grid;
    constexpr auto each = std::make_index_sequence<sizeof(Words) / sizeof *Format::grid>();
    alignas(Words) uint32_t indices[count][lanes];
    UNROLLED for (int j = 0; j < count; j++) {
        const Words index = format.index(run, j);
        memcpy(indices[j], &index, sizeof index);
    }
    asm("" : "+m"(indices));  // loading a lane is cheaper than extracting it
#pragma GCC unroll 1
    for (int j = 0; j < count; j++) {
        const Words first = entries(Format::grid, indices[j], each);
        if constexpr (count == 8) {
            bytes[j] = first;
        } else {
            const Words second = entries(Format::grid, indices[j] + 2, each);
            bytes[2 * j] = alternate<0>(first, second);
            bytes[2 * j + 1] = alternate<1>(first, second);
        }
    }
}

// A grid of four bytes an entry, in half the room. Its bytes have few `levels`, and an entry names
// four by nibbles: the two low ones, and then the two high ones.
template <int size> struct SmallGrid {
    alignas(cache_line) uint16_t entries[size] = {};
    uint8_t levels[16] = {};

    explicit SmallGrid(const uint32_t * grid) {
        for (int entry = 0; entry < size; entry++) {
            for (int i = 0; i < 4; i++) {
                const uint8_t value = grid[entry] >> 8 * i;
                int level = 0;
                while (levels[level] && levels[level] != value) {
                    level++;
                }
                levels[level] = value;
                entries[entry] |= level << (i % 2 * 8 + i / 2 * 4);
            }
        }
    }
};

// Such a grid is a few vectors, so two entries of every row are found at once, by permuting them.
template <typename Format> INLINE void permute_grid(const Format & format, size_t run, Words * bytes) {
    static const SmallGrid<Format::grid_size> small(Format::grid);
    UNROLLED for (int j = 0; j < 8; j += 2) {
        const Words indices = format.index(run, j) | format.index(run, j + 1) << 16;
        const Words both = (Words) look_up_halves<Format::grid_size>(small.entries, (Halves) indices);
        const Words low = shuffle(repeat(small.levels), byte_bits(both, 0, 4));
        const Words high = shuffle(repeat(small.levels), byte_bits(both, 4, 4));
        bytes[j] = (low & 0xffff) | high << 16;
        bytes[j + 1] = low >> 16 | (high & 0xffff0000);
    }
}

template <typename Format> INLINE void read_grid(const Format & format, size_t run, Words * bytes) {
    if constexpr (lanes == 16 && sizeof *Format::grid == 4) {
        permute_grid(format, run, bytes);
    } else {
        load_grid(format, run, bytes);
    }
}

template <typename Block, int group, int zero, auto & grid_> struct Grid : Format<Packed<Block>, 256, group, 2 * zero, zero> {
    static constexpr bool has_grid = true;
    static constexpr auto * grid = grid_;
    static constexpr int grid_size = sizeof grid_ / sizeof *grid;
};

// Quants 4i to 4i + 3 of a run, from their magnitudes and the run's 32 signs.
INLINE Words with_signs(Words magnitudes, Words signs, int i, int zero) {
    return by_bits(signs, i, zero * every_byte - magnitudes, zero * every_byte + magnitudes);
}

// Each byte has seven signs. The eighth makes their number even.
INLINE Words with_parity(Words signs) {
    const uint8_t odd[] = { 0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0 };
    return signs | shuffle(repeat(odd), byte_bits(signs ^ signs >> 4, 0, 4));
}

// From four fields of seven bits.
INLINE Words signs_of(Words x) {
    return with_parity((x & 0x7f) | (x << 1 & 0x7f00) | (x << 2 & 0x7f0000) | (x << 3 & 0x7f000000));
}

INLINE Floats odd_scale(Words x, int from, int count) {
    return to_floats(2 * bits(x, from, count) + 1);
}

struct IQ3_XXS : Grid<block_iq3_xxs, 32, 62, iq3xxs_grid> {
    Floats d = load_halves(packed.odd()) / 4;

    INLINE Floats step(size_t run) const { return d * odd_scale(FIELD(qs, 16 + run), 28, 4); }
    INLINE Words index(size_t run, int j) const { return bits(FIELD(qs, 2 * run + j / 4), j % 4 * 8, 8); }
    INLINE Words quants(size_t run, int i, Words four) const {
        return with_signs(four, signs_of(FIELD(qs, 16 + run)), i, zero);
    }
};

struct IQ3_S : Grid<block_iq3_s, 32, 15, iq3s_grid> {
    Floats d = load_halves(packed.odd());

    INLINE Floats step(size_t run) const { return d * odd_scale(FIELD(scales, 0), 4 * run, 4); }
    INLINE Words index(size_t run, int j) const {
        const Words high = shift_right(FIELD(qh, run / 4), run % 4 * 8);
        return bits(FIELD(qs, 2 * run + j / 4), j % 4 * 8, 8) | (high << (8 - j) & 0x100);
    }
    INLINE Words quants(size_t run, int i, Words four) const { return with_signs(four, FIELD(signs, run), i, zero); }
};

struct IQ2_XXS : Grid<block_iq2_xxs, 32, 43, iq2xxs_grid> {
    Floats d = load_halves(packed.odd()) / 8;

    INLINE Floats step(size_t run) const { return d * odd_scale(FIELD(qs, 2 * run + 1), 28, 4); }
    INLINE Words index(size_t run, int j) const { return bits(FIELD(qs, 2 * run), 8 * j, 8); }
    INLINE Words quants(size_t run, int i, Words four) const {
        return with_signs(four, signs_of(FIELD(qs, 2 * run + 1)), i, zero);
    }
};

// Each half of a word has an index, then seven signs.
struct IQ2_XS : Grid<block_iq2_xs, 16, 43, iq2xs_grid> {
    Floats d = load_halves(packed.odd()) / 8;

    INLINE Floats step(size_t group) const { return d * odd_scale(FIELD(scales, group / 8), group % 8 * 4, 4); }
    INLINE Words index(size_t run, int j) const { return bits(FIELD(qs, 2 * run + j / 2), j % 2 * 16, 9); }
    INLINE Words quants(size_t run, int i, Words four) const {
        return with_signs(four, with_parity(FIELD(qs, 2 * run + i / 4) >> 9 & 0x7f007f), i / 2 % 2 * 4 + i % 2, zero);
    }
};

struct IQ2_S : Grid<block_iq2_s, 16, 43, iq2s_grid> {
    Floats d = load_halves(packed.odd()) / 8;

    INLINE Floats step(size_t group) const { return d * odd_scale(FIELD(scales, group / 8), group % 8 * 4, 4); }
    INLINE Words index(size_t run, int j) const {
        const Words high = shift_right(FIELD(qh, run / 4), run % 4 * 8);
        return bits(FIELD(qs, run), 8 * j, 8) | (high << (8 - 2 * j) & 0x300);
    }
    INLINE Words quants(size_t run, int i, Words four) const { return with_signs(four, FIELD(qs, 8 + run), i, zero); }
};

// In eighths: -1, 0 or 1, with an eighth added or, where `lowered` is 1, taken away.
INLINE Words ternary(Words four, Words lowered) {
    return 8 * (Words) ((Bytes) four + 1) + (lowered == 0 ? splat(2 * every_byte) : splat(0));
}

struct IQ1_S : Grid<block_iq1_s, 32, 9, iq1s_grid> {
    Floats d = load_halves(packed.odd()) / 8;

    INLINE Words high(size_t run) const { return shift_right(FIELD(qh, run / 2), run % 2 * 16); }
    INLINE Floats step(size_t run) const { return d * odd_scale(high(run), 12, 3); }
    INLINE Words index(size_t run, int j) const {
        return bits(FIELD(qs, run), 8 * j, 8) | bits(high(run), 3 * j, 3) << 8;
    }
    INLINE Words quants(size_t run, int, Words four) const { return ternary(four, bits(high(run), 15, 1)); }
};

struct IQ1_M : Grid<block_iq1_m, 16, 9, iq1s_grid> {
    Floats d = half(step_byte(0) | step_byte(1) << 8, 0) / 8;

    INLINE Words step_byte(int i) const { return bits(FIELD(scales, i), 12, 4) | bits(FIELD(scales, i), 28, 4) << 4; }
    INLINE Words high(size_t run) const { return shift_right(FIELD(qh, run / 2), run % 2 * 16); }
    INLINE Floats step(size_t group) const {
        return d * odd_scale(FIELD(scales, group / 8), group / 4 % 2 * 16 + group % 4 * 3, 3);
    }
    INLINE Words index(size_t run, int j) const {
        return bits(FIELD(qs, run), 8 * j, 8) | bits(high(run), 4 * j, 3) << 8;
    }
    INLINE Words quants(size_t run, int i, Words four) const { return ternary(four, bits(high(run), i / 2 * 4 + 3, 1)); }
};
