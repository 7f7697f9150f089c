// Keys or values, read from the cache into tiles of floats.
#pragma once

#include "lanes.h"

namespace stagemesh::kernels {
namespace {

constexpr int tile_cells = 64;
constexpr int largest_head = 576;

// `count` values, which are whole blocks of the type. Each has the bits that upstream gives it.
INLINE void read_values(ggml_type type, const char * from, int count, float * to) {
    if (type == GGML_TYPE_F16) {
        for (int i = 0; i < count; i += lanes) {
            store(to + i, from_halves(from + 2 * i));
        }
    } else if (type == GGML_TYPE_BF16) {
        for (int i = 0; i < count; i += lanes) {
            store(to + i, (Floats) (from_shorts(from + 2 * i) << 16));
        }
    } else if (type == GGML_TYPE_Q8_0) {
        for (int i = 0; i < count; i += 32, from += 34) {
            const Floats step = splat(from_halves(from)[0]);
            UNROLLED for (int j = 0; j < 32; j += lanes) {
                store(to + i + j, to_floats(from_bytes(from + 2 + j)) * step);
            }
        }
    } else if (type == GGML_TYPE_Q4_0) {
        for (int i = 0; i < count; i += 32, from += 18) {
            uint16_t half[lanes] = { load<uint16_t>(from) };
            const Floats step = splat(from_halves(half)[0]);
            UNROLLED for (int j = 0; j < 16; j += lanes) {
                const Ints pairs = from_bytes(from + 2 + j);
                store(to + i + j, to_floats((pairs & 15) - 8) * step);
                store(to + i + j + 16, to_floats((pairs >> 4 & 15) - 8) * step);
            }
        }
    } else if (type == GGML_TYPE_F32) {
        memcpy(to, from, count * sizeof(float));
    } else {
        ggml_get_type_traits(type)->to_float(from, to, count);
    }
}

// Walks over the tiles of one slice, and fetches the next from memory while one is in use.
class Cells {
  public:
    // Only `wanted` is read of a cell, whose values are numbered through its heads.
    Cells(const ggml_tensor * cache, int64_t stream, const int32_t * list, int64_t columns, Span wanted) :
        type(cache->type),
        size(cache->ne[0]),
        cell_stride(cache->nb[1]),
        head_stride(cache->nb[2]),
        data((const char *) cache->data + stream * cache->nb[3]),
        list(list),
        columns(columns),
        fetch_from(offset(wanted.begin / size, wanted.begin % size)),
        fetch_bytes(ggml_row_size(type, wanted.size())) {}

    // Moves on to the tile that was next. `next` is negative after the last.
    INLINE void step(int64_t next) {
        std::copy_n(ahead, tile_cells, now);
        for (int i = 0; next >= 0 && i < tile_cells; i++) {
            ahead[i] = at(next * tile_cells + i);
        }
        fetched = {};
    }

    // Fetches that many more cells of the next tile.
    INLINE void fetch(int count) {
        for (; count > 0 && fetched.cells < tile_cells; count--, fetched.cells++) {
            for (int i = 0; i < fetch_bytes; i += 64) {
                prefetch(ahead[fetched.cells] + fetch_from + i);
            }
        }
    }

    // tile[cell][i], for `part` of a head. With `fetching`, as much of the next tile is fetched meanwhile.
    void read(int64_t head, Span part, bool fetching, float * tile, int first = 0, int count = tile_cells) {
        const size_t from = offset(head, part.begin);
        switch (type == GGML_TYPE_F16 ? part.size() : 0) {
            case 64: return read_as(GGML_TYPE_F16, from, 64, 128, fetching, now + first, count, tile);
            case 128: return read_as(GGML_TYPE_F16, from, 128, 256, fetching, now + first, count, tile);
            default: return read_as(type, from, part.size(), ggml_row_size(type, part.size()), fetching, now + first, count, tile);
        }
    }

    // tile[i][cell]
    INLINE void read_transposed(int64_t head, bool fetching, float * tile) {
        alignas(64) float rows[16 * largest_head];
        for (int cell = 0; cell < tile_cells; cell += 16) {
            read(head, { 0, size }, fetching, rows, cell, 16);
            transpose(rows, size, 16, size, tile + cell, tile_cells);
        }
    }

    INLINE void read_one(int64_t column, int64_t head, Span part, float * row) const {
        read_values(type, at(column) + offset(head, part.begin), part.size(), row);
    }

  private:
    struct Fetched {
        int cells = 0, bytes = 0;
    };

    const ggml_type type;
    const int size;
    const size_t cell_stride, head_stride;
    const char * const data;
    const int32_t * const list;  // the cell of each of the mask's columns; NULL when they are the same
    const int64_t columns;
    const size_t fetch_from;
    const int fetch_bytes;
    const char *now[tile_cells], *ahead[tile_cells] = {};
    Fetched fetched;

    static INLINE void prefetch(const char * address) { __builtin_prefetch(address, 0, 2); }

    // Tiles are read head by head, but fetched in the order of memory, which is cell by cell.
    INLINE void read_as(ggml_type stored, size_t from, int values, int bytes, bool fetching, const char * const * cells, int count,
                        float * tile) {
        Fetched done = fetched;
        const int cell_bytes = fetch_bytes;
        for (int i = 0; i < count; i++) {
            if (fetching) {
                const char * next = ahead[done.cells % tile_cells] + fetch_from + done.bytes;
                for (int line = 0; line < bytes; line += 64) {
                    prefetch(next + line);
                }
                done.bytes += bytes;
                done = done.bytes < cell_bytes ? done : Fetched{ done.cells + 1, 0 };
            }
            read_values(stored, cells[i] + from, values, tile + i * values);
        }
        fetched = done;
    }

    size_t offset(int64_t head, int64_t value) const { return head * head_stride + (value ? ggml_row_size(type, value) : 0); }

    // Padding stands for any cell: it is masked.
    INLINE const char * at(int64_t column) const {
        column = std::min(column, columns - 1);
        return data + (list ? std::max(list[column], 0) : column) * cell_stride;
    }
};

}  // namespace
}  // namespace stagemesh::kernels
