// What an instruction set provides for one type of weights. product.cpp does the rest.
//
// Rows are multiplied in panels of 32, and a vector's lanes are rows, so no sum crosses lanes and
// the vector's length changes no bit. A packed panel has its rows' first blocks, then their second.
// A packed block has the first four bytes of every row, then the next four, and last the one or two
// bytes of each that are left over. It is as large as the blocks that it was made from.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "../target.h"
#include "ggml.h"

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace stagemesh::kernels {

constexpr int panel_rows = 32;

// Lines to prefetch, in eight parts that go between other work. In one burst, some would be dropped.
template <int count> struct Lines {
    const char * first;

    INLINE void fetch(int part) const {
        UNROLLED for (int i = count * part / 8; i < count * (part + 1) / 8; i++) {
            __builtin_prefetch(first + i * cache_line);
        }
    }
};

// Deals out a range to prefetch, a little at a time.
struct Lookahead {
    const char * address;
    size_t step;  // a line at most

    template <int times> INLINE Lines<times> advance() {
        address += times * step;
        return { address - times * step };
    }
};

// Whether one instruction adds four products of bytes to a word, and the kind of bytes that it takes.
enum class Dots { none, unsigned_weights, both_signed };

struct Product {
    int block_size, block_bytes;
    int run_size, run_bytes;  // activations are stored and multiplied a run at a time

    // Stores `runs` of one token's activations, `stride` bytes apart.
    void (*store)(const float * x, int64_t runs, char * stored, size_t stride);

    // The same, from runs that were stored next to each other.
    void (*copy)(const char * x, int64_t runs, char * stored, size_t stride);

    // Packs the first `blocks` of up to 32 rows. Missing rows become zeros.
    void (*pack)(const char * first, size_t stride, int rows, int64_t blocks, char * packed, Lookahead & ahead);

    // Adds to each token's 32 sums. `x` has every token's first run, then every token's second.
    void (*multiply)(const char * packed, int64_t blocks, const char * x, int tokens, float * sums, Lookahead & ahead);

    // How often those two advance the lookahead for each block.
    int pack_advances, multiply_advances;
};

// Each gives NULL for a type that has no format.
const Product * avx2_product(ggml_type type);
const Product * avx_vnni_product(ggml_type type);
const Product * avx512_product(ggml_type type);
const Product * avx512_vnni_product(ggml_type type);
const Product * neon_product(ggml_type type);

}  // namespace stagemesh::kernels
