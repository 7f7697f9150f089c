// Attention. A thread takes a batch of query rows and makes three passes: scores, softmax, values.
// Each tile of keys or values is converted once for all the rows that see it.
//
// A score is summed in order over the head, and an output in order over the cells, to which a
// masked cell adds zero. The denominator is summed in integers. So a row's result does not depend
// on where its cells stand in the list, or on what stands between them.
#ifdef __x86_64__

#include <algorithm>

#include "cells.h"
#include "ops.h"
#include "softmax.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace stagemesh::kernels {
namespace {

constexpr int group_rows = 3;  // in registers at once
constexpr int batch_rows = 96;

// c += a b, for `rows` rows of c and 8 * `vectors` columns. With `fresh`, c starts from zero.
template <int rows, int vectors, bool fresh>
INLINE void multiply(const float * a, size_t a_stride, const float * b, size_t b_stride, int depth, float * c,
                     size_t c_stride) {
    __m256 sums[rows][vectors];
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        sums[i / vectors][i % vectors] =
            fresh ? _mm256_setzero_ps() : _mm256_load_ps(c + i / vectors * c_stride + i % vectors * 8);
    }
#pragma GCC unroll 4
    for (int k = 0; k < depth; k++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            const __m256 column = _mm256_load_ps(b + k * b_stride + 8 * v);
            UNROLLED for (int r = 0; r < rows; r++) {
                sums[r][v] = _mm256_fmadd_ps(_mm256_set1_ps(a[r * a_stride + k]), column, sums[r][v]);
            }
        }
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        _mm256_store_ps(c + i / vectors * c_stride + i % vectors * 8, sums[i / vectors][i % vectors]);
    }
}

template <int vectors, bool fresh, typename... Operands> INLINE void multiply_rows(int rows, Operands... operands) {
    switch (rows) {
        case 1: return multiply<1, vectors, fresh>(operands...);
        case 2: return multiply<2, vectors, fresh>(operands...);
        default: return multiply<group_rows, vectors, fresh>(operands...);
    }
}

int64_t mask_columns(const ggml_tensor * op) {
    return op->src[5] ? op->src[5]->ne[0] : op->src[1]->ne[1];
}

// The extra line keeps rows out of each other's cache sets.
size_t score_stride(const ggml_tensor * op) {
    return GGML_PAD(mask_columns(op), tile_cells) + cache_line / sizeof(float);
}

// Fewer at long contexts, to keep a thread's scores near 8 MiB.
int64_t rows_at_once(const ggml_tensor * op) {
    return std::clamp<int64_t>((1 << 21) / score_stride(op) / group_rows, 4, batch_rows / group_rows) * group_rows;
}

size_t thread_floats(const ggml_tensor * op) {
    const size_t key_size = op->src[1]->ne[0], value_size = op->src[2]->ne[0];
    const size_t rows = std::min(rows_at_once(op), ggml_nrows(op));
    return rows * (key_size + value_size + score_stride(op)) + tile_cells * std::max(key_size, value_size);
}

// Some query rows of one slice. Rows are numbered by KV head, then token, then query head.
class Batch {
  public:
    Batch(const ggml_tensor * op, float * work, int64_t slice, int64_t first, int count) :
        op(op),
        slice(slice),
        count(count),
        key_size(op->src[1]->ne[0]),
        value_size(op->src[2]->ne[0]),
        stride(score_stride(op)),
        queries(work),
        outputs(queries + count * key_size),
        scores(outputs + count * value_size),
        tile(scores + count * stride) {
        const ggml_tensor * q = op->src[0];
        const int64_t sharing = q->ne[2] / op->src[1]->ne[2];
        for (int r = 0; r < count; r++) {
            const int64_t number = first + r, kv_head = number / sharing / q->ne[1];
            add_row(r, kv_head, kv_head * sharing + number % sharing, number / sharing % q->ne[1]);
        }
    }

    void attend() {
        score();
        for (const Group * group = groups; group < groups_end; group++) {
            for (int r = group->first; r < group->first + group->count; r++) {
                rows[r].total = softmax(op, rows[r].head, rows[r].mask, group->span, scores + r * stride);
            }
        }
        gather();
        for (int r = 0; r < count; r++) {
            finish(r);
        }
    }

  private:
    struct Row {
        int64_t kv_head, head, token;
        Mask mask;
        float total;
    };

    // Neighbouring rows that read the same cells.
    struct Group {
        int first, count;
        int64_t kv_head;
        Span span;
    };

    const ggml_tensor * op;
    const int64_t slice;
    const int count, key_size, value_size;
    const size_t stride;
    float *const queries, *const outputs, *const scores, *const tile;
    Row rows[batch_rows];
    Group groups[batch_rows], *groups_end = groups;
    Span span;

    const int32_t * list() const {
        return op->src[5] ? (const int32_t *) ((const char *) op->src[5]->data + slice * op->src[5]->nb[1]) : nullptr;
    }

    Cells cells(const ggml_tensor * cache) const {
        const char * data = (const char *) cache->data + slice * cache->ne[3] / op->ne[3] * cache->nb[3];
        const int size = cache->ne[0], bytes = ggml_row_size(cache->type, size);
        return { data,  cache->nb[1], cache->nb[2],     cache->type,     size,
                 bytes, list(),       mask_columns(op), rows[0].kv_head, rows[count - 1].kv_head };
    }

    void add_row(int r, int64_t kv_head, int64_t head, int64_t token) {
        const ggml_tensor *q = op->src[0], *masks = op->src[3];
        memcpy(queries + r * key_size, (const char *) q->data + token * q->nb[1] + head * q->nb[2] + slice * q->nb[3],
               key_size * sizeof(float));
        const char * values = masks ? (const char *) masks->data + token * masks->nb[1] +
                                          head % masks->ne[2] * masks->nb[2] + slice % masks->ne[3] * masks->nb[3]
                                    : nullptr;
        const bool same = r > 0 && (const char *) rows[r - 1].mask.values == values;
        rows[r] = { kv_head, head, token,
                    same ? rows[r - 1].mask : Mask::of((const ggml_fp16_t *) values, list(), mask_columns(op)), 0 };

        const Span seen = rows[r].mask.span;
        span.cover(seen);
        if (Group * last = r > 0 ? groups_end - 1 : nullptr;
            last && last->count < group_rows && last->kv_head == kv_head && last->span.meets(seen)) {
            last->count++;
            last->span.cover(seen);
        } else {
            *groups_end++ = { r, 1, kv_head, seen };
        }
    }

    // Tiles are the outer loop, because a cell's heads are neighbours in memory.
    void score() {
        Cells keys = cells(op->src[1]);
        for (int64_t first = span.begin / tile_cells * tile_cells; first < span.end; first += tile_cells) {
            keys.prefetch_from(first + tile_cells);
            int64_t loaded = -1;
            for (const Group * group = groups; group < groups_end; group++) {
                if (!group->span.meets({ first, first + tile_cells })) {
                    continue;
                }
                if (loaded != group->kv_head) {
                    keys.read_transposed(first, loaded = group->kv_head, tile);
                }
                multiply_rows<4, true>(group->count, queries + group->first * key_size, key_size, tile, tile_cells,
                                       key_size, scores + group->first * stride + first, stride);
            }
        }
    }

    void gather() {
        Cells cached = cells(op->src[2]);
        std::fill_n(outputs, count * value_size, 0.0f);
        for (int64_t first = span.begin / tile_cells * tile_cells; first < span.end; first += tile_cells) {
            cached.prefetch_from(first + tile_cells);
            int64_t loaded = -1;
            for (const Group * group = groups; group < groups_end; group++) {
                const int64_t begin = std::max(first, group->span.begin),
                              end = std::min(first + tile_cells, group->span.end);
                if (begin >= end) {
                    continue;
                }
                if (loaded != group->kv_head) {
                    cached.read_tile(first, loaded = group->kv_head, tile);
                }
                const float *weights = scores + group->first * stride + begin,
                            *values = tile + (begin - first) * value_size;
                float * output = outputs + group->first * value_size;
                int i = 0;
                for (; i + 32 <= value_size; i += 32) {
                    multiply_rows<4, false>(group->count, weights, stride, values + i, value_size, end - begin,
                                            output + i, value_size);
                }
                if (i < value_size) {
                    multiply_rows<2, false>(group->count, weights, stride, values + i, value_size, end - begin,
                                            output + i, value_size);
                }
            }
        }
    }

    // The same sum without the cells of no weight, since zero times a stale infinity is not zero.
    void gather_visible(int r) {
        float * output = outputs + r * value_size;
        std::fill_n(output, value_size, 0.0f);
        for (int64_t column = rows[r].mask.span.begin; column < rows[r].mask.span.end; column++) {
            if (const float * weight = scores + r * stride + column; *weight != 0) {
                cells(op->src[2]).read(column, rows[r].kv_head, tile);
                for (int i = 0; i < value_size; i += 16) {
                    multiply<1, 2, false>(weight, 0, tile + i, 0, 1, output + i, 0);
                }
            }
        }
    }

    void finish(int r) {
        const float * output = outputs + r * value_size;
        int unordered = 0;
        for (int i = 0; i < value_size; i += 8) {
            unordered |=
                _mm256_movemask_ps(_mm256_cmp_ps(_mm256_load_ps(output + i), _mm256_setzero_ps(), _CMP_UNORD_Q));
        }
        if (unordered) {
            gather_visible(r);
        }
        auto * result =
            (float *) ((char *) op->data + rows[r].head * op->nb[1] + rows[r].token * op->nb[2] + slice * op->nb[3]);
        const __m256 factor = _mm256_set1_ps(rows[r].total == 0 ? 0 : 1 / rows[r].total);
        for (int i = 0; i < value_size; i += 8) {
            _mm256_storeu_ps(result + i, _mm256_mul_ps(_mm256_load_ps(output + i), factor));
        }
    }
};

size_t work_size(const ggml_tensor * op, int threads) {
    return cache_line + threads * thread_floats(op) * sizeof(float);
}

// Threads get equal numbers of rows, even where that makes two of them read one KV head.
void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    float * work = (float *) line_aligned(team.work) + team.ith * thread_floats(op);
    const int64_t slice_rows = op->ne[1] * op->ne[2], end = ggml_nrows(op) * (team.ith + 1) / team.nth;
    for (int64_t row = ggml_nrows(op) * team.ith / team.nth, count; row < end; row += count) {
        count = std::min({ rows_at_once(op), end - row, slice_rows - row % slice_rows });
        Batch(op, work, row / slice_rows, row % slice_rows, count).attend();
    }
}

}  // namespace
}  // namespace stagemesh::kernels
END_TARGET

const stagemesh::kernels::Kernel * stagemesh::kernels::avx2_attention(const ggml_tensor * op) {
    static constexpr Kernel kernel = { work_size, compute };
    const auto readable = [](const ggml_tensor * cells) {
        return cells->ne[0] % 16 == 0 && cells->ne[0] <= largest_head &&
               (cells->type == GGML_TYPE_F32 || ggml_get_type_traits(cells->type)->to_float);
    };
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2];
    return q->type == GGML_TYPE_F32 && readable(k) && readable(v) && k->ne[2] == v->ne[2] ? &kernel : nullptr;
}

#endif
