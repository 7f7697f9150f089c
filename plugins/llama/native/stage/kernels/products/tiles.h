// The loops over a panel, and the list of formats. A run of weights is unpacked once, and multiplied
// by every token, a tile at a time.
#pragma once

#include "runs.h"

template <typename Format> struct Tiles {
    using Layout = typename Format::Layout;
    using Run = std::conditional_t<Format::size == 8, FloatRun<Format>, QuantizedRun<Format>>;
    using Input = typename Run::Input;

    static constexpr int bytes = sizeof(typename Layout::Stored), runs = Format::size / Input::size;
    static constexpr int stacks = panel_rows / lanes / stack;
    static constexpr int lines = (panel_rows * bytes / runs / stacks + cache_line - 1) / cache_line;

    // `lone` is the number of tokens, if they are few enough to be one tile, and else 0.
    template <int lone>
    static INLINE void multiply_run(const Format (&formats)[stack], size_t index, const Input * x, Sums * sums, Sums * end,
                                    Lines<lines> ahead) {
        Words entries[stack][8];
        if constexpr (Format::has_grid) {
            read_grid(formats[0], index, entries[0]);
            read_grid(formats[1], index, entries[1]);
        }
        Run run(formats, index);
        if constexpr (lone > 0) {
            return run.template multiply<lone, true>(x, sums, entries, ahead);
        }
        run.unpack(entries, ahead);
        for (; sums + tile <= end; sums += tile, x += tile) {
            run.template multiply<tile>(x, sums, entries, ahead);
        }
#pragma GCC unroll 1
        for (; sums < end; sums++, x++) {
            run.template multiply<1>(x, sums, entries, ahead);
        }
    }

    template <int lone>
    static void multiply_blocks(const char * packed, int64_t blocks, const Input * x, size_t count, float * output,
                                Lookahead & lookahead) {
        const size_t tokens = lone ? lone : count;
        Lookahead ahead = lookahead;
        for (; blocks > 0; blocks--, packed += panel_rows * bytes, x += runs * tokens) {
#pragma GCC unroll 1
            for (size_t row = 0; row < panel_rows; row += stack * lanes) {
                const Format formats[stack] = { { Layout{ packed, row } }, { Layout{ packed, row + lanes } } };
                Sums * sums = (Sums *) (output + row);
#pragma GCC unroll 1
                for (size_t run = 0; run < runs; run++) {
                    multiply_run<lone>(formats, run, x + run * tokens, sums, sums + tokens, ahead.advance<lines>());
                }
            }
        }
        lookahead = ahead;
    }

    static void multiply(const char * packed, int64_t blocks, const char * x, int tokens, float * sums, Lookahead & ahead) {
        auto loops = tokens == 1 ? multiply_blocks<1> : multiply_blocks<0>;
        if constexpr (registers == 16) {  // an unpacked run would not stay in so few
            loops = tokens == 2 ? multiply_blocks<2> : tokens == 3 ? multiply_blocks<3> : tokens == 4 ? multiply_blocks<4> : loops;
        }
        loops(packed, blocks, (const Input *) x, tokens, sums, ahead);
    }

    static constexpr Product product = {
        Format::size, bytes, Input::size, sizeof(Input), store<Input>, copy<sizeof(Input)>,
        pack<Layout>, multiply, pack_advances<Layout>, runs * stacks * lines,
    };
};

const Product * product_for(ggml_type type) {
#define FORMAT(name) case GGML_TYPE_##name: return &Tiles<name>::product;
#define FLOATS(name) case GGML_TYPE_##name: return &Tiles<FloatFormat<GGML_TYPE_##name>>::product;
    switch (type) {
#ifndef ABOVE_BEST_ISA
        FLOATS(F32) FLOATS(F16) FLOATS(BF16)
        FORMAT(Q8_0) FORMAT(Q5_1) FORMAT(Q5_0) FORMAT(Q4_1) FORMAT(Q4_0) FORMAT(MXFP4) FORMAT(NVFP4)
        FORMAT(Q6_K) FORMAT(Q5_K) FORMAT(Q4_K) FORMAT(Q3_K) FORMAT(Q2_K)
        FORMAT(IQ4_NL) FORMAT(IQ4_XS) FORMAT(IQ3_S) FORMAT(IQ3_XXS)
        FORMAT(IQ2_S) FORMAT(IQ2_XS) FORMAT(IQ2_XXS) FORMAT(IQ1_M) FORMAT(IQ1_S)
#endif
        default: return nullptr;
    }
}
