// The arithmetic: a run of weights times a tile of tokens.
//
// A group's products are summed as integers, so exactly, in whichever way suits the instruction
// set. Every operation on floats is the same for all of them, and runs are added in order.
#pragma once

#include "activations.h"
#include "grids.h"

// Vectors of rows that are multiplied together, so that each load of activations serves two.
constexpr int stack = 2;
// Tokens that are multiplied together. With more, the compiler runs out of registers.
constexpr int tile = registers == 16 ? 3 : 4;

using Sums = Floats[panel_rows / lanes];

// Ends an expression. Compilers would otherwise gather a tile's products before they add any, and spill them.
template <typename Vector> INLINE void pin(Vector & value) {
#ifdef __x86_64__
    asm volatile("" : "+v"(value));
#else
    (void) value;
#endif
}

// One run of a stack of rows. Its steps are set first. Its weights are unpacked either all at once
// or, for a `lone` tile, each just before it is used, so that it never leaves its register.
template <typename Format> class QuantizedRun {
    static constexpr bool has_dots = dots != Dots::none;

    // Multipliers go into the bytes where those may be large, and otherwise into the widening of sums.
    static constexpr bool folded = Format::has_multipliers && has_dots, multiplied = Format::has_multipliers && !has_dots;
    static constexpr bool recentred = dots == Dots::both_signed && (folded || Format::top > 127);

    static constexpr int zero() {
        if constexpr (folded) {
            return Format::multiplied_zero;
        }
        return Format::zero;
    }

    // With no instruction for dot products, pairs of products are summed in 16 bits for as many
    // steps as cannot overflow. Where even one could, weights and activations are widened first.
    static constexpr int groups = 32 / Format::group, room = 32767 / (2 * 127 * Format::top);
    static constexpr bool wide = !has_dots && room == 0;
    static constexpr int words = wide ? 16 : 8, steps = words / groups;
    static constexpr int depth = std::min(multiplied ? 4 : steps, room >= 8 ? 8 : room >= 4 ? 4 : room >= 2 ? 2 : 1);

  public:
    using Input = Rounded<multiplied ? 2 : groups, zero() - 128 * recentred,
                          multiplied ? Kept::share : Format::has_floor ? Kept::sum : Kept::start, wide>;

    INLINE QuantizedRun(const Format (&formats)[stack], size_t run) : formats(formats), run(run) {
        UNROLLED for (int r = 0; r < stack; r++) {
            UNROLLED for (int group = 0; group < groups; group++) {
                step[r][group] = formats[r].step(groups * run + group);
                base[r][group] = step[r][group] * -integer_base;  // exact, since a step has few digits
                if constexpr (Format::has_floor) {
                    floor[r][group] = -formats[r].floor(groups * run + group);
                }
            }
            if constexpr (Format::has_multipliers) {
                both[r] = (Words) formats[r].multipliers(run);
                multipliers[r][0] = pick(both[r], 0x01000100);
                multipliers[r][1] = pick(both[r], 0x03020302);
            }
        }
    }

    // `entries` is where a grid's were put.
    template <int lines> INLINE void unpack(int word, const Words (&entries)[stack][8], Lines<lines> ahead) {
        if (wide && word % 2) {
            return;
        }
        const int i = wide ? word / 2 : word;
        ahead.fetch(i);
        UNROLLED for (int r = 0; r < stack; r++) {
            Words quants;
            if constexpr (Format::has_grid) {
                quants = formats[r].quants(run, i, entries[r][i]);
            } else {
                quants = formats[r].quants(run, i);
            }
            if constexpr (folded) {  // two bytes at once: neither result leaves its own
                const Halves multiplier = (Halves) multipliers[r][i / 4];
                quants = (Words) ((Halves) quants * multiplier + (zero() * 0x0101 - Format::zero * 0x0101 * multiplier));
            }
            if constexpr (wide) {
                q[r][word] = quants & 0x00ff00ff;
                q[r][word + 1] = (Words) ((Halves) quants >> 8);
            } else {
                q[r][word] = recentred ? quants ^ 128 * every_byte : quants;
            }
        }
    }

    template <int lines> INLINE void unpack(const Words (&entries)[stack][8], Lines<lines> ahead) {
        UNROLLED for (int word = 0; word < words; word++) {
            unpack(word, entries, ahead);
        }
    }

    template <int tokens, bool lone = false, int lines>
    INLINE void multiply(const Input * __restrict x, Sums * __restrict sums, const Words (&entries)[stack][8], Lines<lines> ahead) {
        UNROLLED for (int group = 0; group < groups; group++) {
            Words exact[tokens][stack];
            Shorts narrow[tokens][stack];
            UNROLLED for (int t = 0; t < tokens; t++) {
                UNROLLED for (int r = 0; r < stack; r++) {
                    exact[t][r] = start(x[t], group, r);
                }
            }
            UNROLLED for (int word = steps * group; word < steps * (group + 1); word++) {
                if constexpr (lone) {
                    unpack(word, entries, ahead);
                }
                if constexpr (lone && wide) {
                    add_widened(exact, x, word);
                } else {
                    add_word<lone>(exact, narrow, x, word);
                }
            }
            UNROLLED for (int t = 0; t < tokens; t++) {
                add_group(exact[t], x[t], group, sums[t]);
            }
        }
    }

  private:
    static INLINE Words values_of(const Input & x, int word) { return splat(load<uint32_t>((const char *) x.q + 4 * word)); }

    // What is pinned here is loaded once. With few registers, the compiler would load it for each use.
    template <bool lone, int tokens>
    INLINE void add_word(Words (&exact)[tokens][stack], Shorts (&narrow)[tokens][stack], const Input * x, int word) const {
        Words weights[stack];
        UNROLLED for (int r = 0; r < stack; r++) {
            weights[r] = q[r][word];
            if constexpr (registers == 16 && !lone && !wide && tokens > 1) {
                pin(weights[r]);
            }
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            Words values = values_of(x[t], word);
            if constexpr (registers == 16 && lone && tokens < 4) {
                pin(values);
            }
            UNROLLED for (int r = 0; r < stack; r++) {
                add_step(exact[t][r], narrow[t][r], weights[r], values, r, word);
            }
        }
    }

    // Both halves of a word at once, since they were unpacked together.
    template <int tokens> INLINE void add_widened(Words (&exact)[tokens][stack], const Input * x, int word) const {
        if (word % 2) {
            return;
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            Words even = values_of(x[t], word), odd = values_of(x[t], word + 1);
            pin(even);
            pin(odd);
            UNROLLED for (int r = 0; r < stack; r++) {
                exact[t][r] += short_products(q[r][word], even) + short_products(q[r][word + 1], odd);
                pin(exact[t][r]);
            }
        }
    }

    INLINE Words start(const Input & x, int group, int r) const {
        if constexpr (multiplied) {
            return integer_base_bits + short_products(both[r], splat(load<uint32_t>(x.sums)));
        }
        return splat(Format::has_floor ? integer_base_bits : uint32_t(x.sums[group]));
    }

    INLINE void add_step(Words & exact, Shorts & narrow, Words weights, Words x, int r, int word) const {
        if constexpr (has_dots) {
            exact = add_dot(exact, weights, x);
        } else if constexpr (wide) {
            exact += short_products(weights, x);
        } else {
            narrow = word % depth ? narrow + byte_products(weights, x) : byte_products(weights, x);
            pin(narrow);
            if ((word + 1) % depth) {
                return;
            }
            exact += short_products((Words) narrow, multiplied ? multipliers[r][word / 4] : splat(0x00010001));
        }
        pin(exact);
    }

    INLINE void add_group(const Words (&exact)[stack], const Input & x, int group, Sums & sums) const {
        Floats token_step = splat_float(x.step), token_sum = splat_float(x.sums[group]);
        pin(token_step);
        if constexpr (Format::has_floor) {
            pin(token_sum);
        }
        UNROLLED for (int r = 0; r < stack; r++) {
            sums[r] = fma(fma((Floats) exact[r], step[r][group], base[r][group]), token_step, sums[r]);
            if constexpr (Format::has_floor) {
                sums[r] = fma(floor[r][group], token_sum, sums[r]);
            }
        }
    }

    const Format (&formats)[stack];
    const size_t run;
    Words q[stack][words], both[stack], multipliers[stack][2];
    Floats step[stack][groups], base[stack][groups], floor[stack][groups];
};

template <typename Format> class FloatRun {
  public:
    using Input = Unrounded;

    INLINE FloatRun(const Format (&formats)[stack], size_t) : formats(formats) {}

    template <int lines> INLINE void unpack(int i, Lines<lines> ahead) {
        ahead.fetch(i);
        UNROLLED for (int r = 0; r < stack; r++) {
            weights[r][i] = formats[r].weights(i);
        }
    }

    template <int lines> INLINE void unpack(const Words (&)[stack][8], Lines<lines> ahead) {
        UNROLLED for (int i = 0; i < 8; i++) {
            unpack(i, ahead);
        }
    }

    template <int tokens, bool lone = false, int lines>
    INLINE void multiply(const Input * x, Sums * sums, const Words (&)[stack][8], Lines<lines> ahead) {
        Floats run[tokens][stack] = {};
        UNROLLED for (int i = 0; i < 8; i++) {
            if constexpr (lone) {
                unpack(i, ahead);
            }
            UNROLLED for (int t = 0; t < tokens; t++) {
                UNROLLED for (int r = 0; r < stack; r++) {
                    run[t][r] = fma(weights[r][i], splat_float(x[t].values[i]), run[t][r]);
                }
            }
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int r = 0; r < stack; r++) {
                sums[t][r] += run[t][r];
            }
        }
    }

  private:
    const Format (&formats)[stack];
    Floats weights[stack][8];
};
