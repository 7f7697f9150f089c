// Packed blocks, whose layout is described in product.h: how they are made, and how formats read them.
#pragma once

// A block as the file stores it. The bytes left over from whole words come first, unless `odd_last`.
template <typename Stored_, bool odd_last = false> struct Packed {
    using Stored = Stored_;
    static constexpr int words = sizeof(Stored) / 4, odd_bytes = sizeof(Stored) % 4;
    static constexpr int words_at = odd_last ? 0 : odd_bytes, odd_at = odd_last ? 4 * words : 0;

    const char * block;
    size_t row;  // of the panel, in the first lane

    // Word number `index` of the field at `offset`.
    INLINE Words word(size_t offset, size_t index) const {
        return load<Words>(block + 4 * row + 4 * panel_rows * ((offset - words_at) / 4 + index));
    }

    INLINE const char * odd() const { return block + 4 * panel_rows * words + odd_bytes * row; }
};

// Reads a word of one of the block's fields.
#define FIELD(name, index) packed.word(offsetof(Stored, name), index)

template <typename Layout> INLINE void pack_short_panel(const char * first, size_t stride, int rows, char * packed) {
    memset(packed, 0, panel_rows * sizeof(typename Layout::Stored));
    for (int row = 0; row < rows; row++, first += stride) {
        for (int word = 0; word < Layout::words; word++) {
            memcpy(packed + 4 * (panel_rows * word + row), first + Layout::words_at + 4 * word, 4);
        }
        memcpy(packed + 4 * panel_rows * Layout::words + Layout::odd_bytes * row, first + Layout::odd_at,
               Layout::odd_bytes);
    }
}

template <typename Layout> constexpr int pack_advances = (Layout::words + 3) / 4 * 4;

template <typename Layout>
void pack(const char * first, size_t stride, int rows, int64_t blocks, char * packed, Lookahead & lookahead) {
    constexpr size_t bytes = sizeof(typename Layout::Stored);
    Lookahead ahead = lookahead;
    for (; blocks > 0; blocks--, first += bytes, packed += panel_rows * bytes) {
        if (rows < panel_rows) {
            pack_short_panel<Layout>(first, stride, rows, packed);
            continue;
        }
#pragma GCC unroll 1
        for (int next = 0; next < Layout::words; next += 4) {
            const int word = std::min(next, Layout::words - 4);
            const auto lines = ahead.advance<4>();
            UNROLLED for (int part = 0; part < 8; part++) {
                lines.fetch(part);
            }
            UNROLLED for (int row = 0; row < panel_rows; row += lanes) {
                const char * from = first + row * stride + Layout::words_at + 4 * word;
                asm("" : "+r"(from));  // or the compiler keeps a pointer to every row, on the stack
                Words words[4];
                transpose(from, stride, words);
                UNROLLED for (int i = 0; i < 4; i++) {
                    memcpy(packed + 4 * (panel_rows * (word + i) + row), &words[i], sizeof(Words));
                }
            }
        }
#pragma GCC unroll 8
        for (int row = 0; row < panel_rows && Layout::odd_bytes; row++) {
            memcpy(packed + 4 * panel_rows * Layout::words + Layout::odd_bytes * row,
                   first + row * stride + Layout::odd_at, Layout::odd_bytes);
        }
    }
    lookahead = ahead;
}
