// Attention. A batch of query rows makes two passes over tiles of cells: one for scores, and one
// for weights and values. Each tile is converted once for all the rows that see it.
//
// A score is summed in order over the head, and an output in order over the cells, to which a
// masked cell adds zero. The denominator is summed in integers. So a row's result does not depend
// on where its cells stand in the list, or on what stands between them.
#pragma once

#include "multiply.h"
#include "softmax.h"

namespace stagemesh::kernels {
namespace {
namespace attention {

constexpr int own_rows = 96;      // in a thread's own batch
constexpr int shared_rows = 192;  // in a batch that the team shares

int64_t mask_columns(const ggml_tensor * op) {
    return op->src[5] ? op->src[5]->ne[0] : op->src[1]->ne[1];
}

// Fewer at long contexts, to keep a thread's scores near 8 MiB.
int64_t rows_at_once(const ggml_tensor * op) {
    return std::clamp<int64_t>((1 << 21) / mask_columns(op) / group_rows, 4, own_rows / group_rows) * group_rows;
}

size_t score_floats(const ggml_tensor * op) {
    return std::min(rows_at_once(op), ggml_nrows(op)) * GGML_PAD(mask_columns(op), tile_cells);
}

size_t thread_floats(const ggml_tensor * op) {
    const size_t key_size = op->src[1]->ne[0], value_size = op->src[2]->ne[0];
    const size_t rows = std::min<int64_t>(shared_rows, ggml_nrows(op));
    return rows * (line_floats + key_size + value_size) + tile_cells * std::max(key_size, value_size);
}

// Some query rows of one slice. Rows are numbered by KV head, then token, then query head.
class Batch {
  public:
    Batch(const ggml_tensor * op, Masks & known, float * work, float * scores, int64_t slice, int64_t first, int count) :
        op(op),
        softmax(op),
        slice(slice),
        count(count),
        key_size(op->src[1]->ne[0]),
        value_size(op->src[2]->ne[0]),
        peaks(work),
        queries(peaks + count * line_floats),
        outputs(queries + count * key_size),
        tile(outputs + count * value_size),
        scores(scores) {
        const ggml_tensor * q = op->src[0];
        const int64_t sharing = q->ne[2] / op->src[1]->ne[2];
        for (int r = 0; r < count; r++) {
            const int64_t number = first + r, kv_head = number / sharing / q->ne[1];
            add_row(r, known, kv_head, kv_head * sharing + number % sharing, number / sharing % q->ne[1]);
        }
        std::fill_n(peaks, count * line_floats, -3e38f);
    }

    Span tiles() const { return seen; }

    // The values of a cell that the batch reads, numbered through the KV heads.
    Span values() const { return { rows[0].kv_head * value_size, (rows[count - 1].kv_head + 1) * value_size }; }

    // Tiles are the outer loop, because a cell's heads are neighbours in memory.
    void score(Span own) {
        Cells keys = cells(op->src[1], { rows[0].kv_head * key_size, (rows[count - 1].kv_head + 1) * key_size });
        const int pace = fetch_pace();
        keys.step(own.size() ? own.begin : -1);
        for (int64_t at = own.begin; at < own.end; at++) {
            keys.step(at + 1 < own.end ? at + 1 : -1);
            int64_t loaded = -1;
            for (const Group * group = groups; group < groups_end; group++) {
                if (!group->seen.has(at)) {
                    continue;
                }
                if (loaded != group->kv_head) {
                    keys.read_transposed(loaded = group->kv_head, !pace, tile);
                }
                keys.fetch(pace);
                multiply<true>(group->count, { queries + group->first * key_size, key_size }, { tile, tile_cells }, key_size,
                               { scores_of(group->first, at), tile_cells }, tile_cells);
                for (int r = group->first; r < group->first + group->count; r++) {
                    softmax.score(scores_of(r, at), rows[r].mask, rows[r].mask_factor, at, peaks + r * line_floats);
                }
            }
        }
    }

    // Takes in the peaks that a thread found, which start its work area.
    void raise_peaks(const float * found) {
        for (int r = 0; r < count; r++) {
            for (int i = 0; i < lanes; i++) {
                rows[r].peak = std::max(rows[r].peak, found[r * line_floats + i]);
            }
        }
    }

    // Writes the part of the result that comes of `own`, among `values()`.
    void gather(Span own) {
        Cells cached = cells(op->src[2], own);
        const int pace = fetch_pace();
        alignas(64) float weights[group_rows * tile_cells];
        std::fill_n(outputs, count * value_size, 0.0f);
        cached.step(seen.size() ? seen.begin : -1);
        for (int64_t at = seen.begin; at < seen.end; at++) {
            cached.step(at + 1 < seen.end ? at + 1 : -1);
            int64_t loaded = -1;
            for (const Group * group = groups; group < groups_end; group++) {
                const Span part = part_of(own, group->kv_head);
                if (!part.size() || !group->seen.has(at)) {
                    continue;
                }
                if (loaded != group->kv_head) {
                    cached.read(loaded = group->kv_head, part, !pace, tile);
                }
                cached.fetch(pace);
                for (int i = 0, r = group->first; i < group->count; i++, r++) {
                    Softmax::weigh(scores_of(r, at), rows[r].peak, weights + i * tile_cells, totals[r]);
                }
                multiply<false>(group->count, { weights, tile_cells }, { tile, (size_t) part.size() }, tile_cells,
                                { outputs + group->first * value_size, value_size }, part.size());
            }
        }
        for (int r = 0; r < count; r++) {
            if (const Span part = part_of(own, rows[r].kv_head); part.size()) {
                finish(r, part, cached);
            }
        }
    }

  private:
    struct Row {
        int64_t kv_head, head, token;
        Mask mask;
        float mask_factor, sink, peak;
    };

    // Neighbouring rows that read the same cells.
    struct Group {
        int first, count;
        int64_t kv_head;
        Span seen;
    };

    const ggml_tensor * op;
    const Softmax softmax;
    const int64_t slice;
    const int count;
    const uint32_t key_size, value_size;
    float *const peaks, *const queries, *const outputs, *const tile, *const scores;
    Row rows[shared_rows];
    Softmax::Total totals[shared_rows];
    Group groups[shared_rows], *groups_end = groups;
    Span seen;

    const int32_t * list() const { return op->src[5] ? (const int32_t *) floats_at(op->src[5], slice) : nullptr; }

    Cells cells(const ggml_tensor * cache, Span wanted) const {
        return { cache, slice * cache->ne[3] / op->ne[3], list(), mask_columns(op), wanted };
    }

    // The cells of the next tile that each group fetches. With few groups to a head it is 0, and reading does it.
    int fetch_pace() const {
        const int all = groups_end - groups, heads = rows[count - 1].kv_head - rows[0].kv_head + 1;
        return all < 4 * heads ? 0 : (tile_cells + all - 1) / all;
    }

    INLINE float * scores_of(int r, int64_t at) const { return scores + ((at - seen.begin) * count + r) * tile_cells; }

    INLINE Span part_of(Span own, int64_t kv_head) const {
        return { std::max<int64_t>(own.begin - kv_head * value_size, 0), std::min<int64_t>(own.end - kv_head * value_size, value_size) };
    }

    void add_row(int r, Masks & known, int64_t kv_head, int64_t head, int64_t token) {
        const ggml_tensor *masks = op->src[3], *sinks = op->src[4];
        const float * query = floats_at(op->src[0], token, head, slice);
        for (size_t i = 0; i < key_size; i += lanes) {
            store(queries + r * key_size + i, load(query + i) * softmax.query_factor());
        }
        const auto * added = masks ? (const ggml_fp16_t *) floats_at(masks, token, head % masks->ne[2], slice % masks->ne[3]) : nullptr;
        const Mask & mask = known.of(token, added, list(), mask_columns(op));
        const float sink = sinks ? ((const float *) sinks->data)[head] * log2_e : -INFINITY;
        rows[r] = { kv_head, head, token, mask, softmax.mask_factor(head, op->ne[1]), sink, sink };
        totals[r].high = totals[r].low = Ints{};

        seen.cover(mask.seen);
        if (Group * last = r > 0 ? groups_end - 1 : nullptr;
            last && last->count < group_rows && last->kv_head == kv_head && last->seen.meets(mask.seen)) {
            last->count++;
            last->seen.cover(mask.seen);
        } else {
            *groups_end++ = { r, 1, kv_head, mask.seen };
        }
    }

    // The same sum without the cells of no weight, since zero times a stale infinity is not zero.
    void gather_visible(int r, Span part, const Cells & cached) {
        float * output = outputs + r * value_size;
        alignas(64) float weights[tile_cells];
        Softmax::Total unused = {};
        std::fill_n(output, value_size, 0.0f);
        for (int64_t at = rows[r].mask.seen.begin; at < rows[r].mask.seen.end; at++) {
            Softmax::weigh(scores_of(r, at), rows[r].peak, weights, unused);
            for (int i = 0; i < tile_cells; i++) {
                if (weights[i] != 0) {
                    cached.read_one(at * tile_cells + i, rows[r].kv_head, part, tile);
                    multiply<false>(1, { weights + i, 0 }, { tile, 0 }, 1, { output, 0 }, part.size());
                }
            }
        }
    }

    void finish(int r, Span part, const Cells & cached) {
        const Row & row = rows[r];
        const float * output = outputs + r * value_size;
        int unordered = 0;
        for (int i = 0; i < part.size(); i++) {
            unordered |= std::isnan(output[i]);
        }
        if (unordered) {
            gather_visible(r, part, cached);
        }
        const float total = totals[r].value() + power_of_two<Softmax::shift>(splat(row.sink - row.peak))[0];
        float * result = floats_at(op, row.head, row.token, slice) + part.begin;
        for (int i = 0; i < part.size(); i += lanes) {
            store(result + i, load(output + i) * (total == 0 ? 0 : 1 / total));
        }
    }
};

size_t work_size(const ggml_tensor * op, int threads) {
    return work_bytes(threads * (thread_floats(op) + score_floats(op)));
}

// With few rows, threads that took some each would read the same cells. So they share one batch:
// each scores a run of the cells, and then sums a run of every cell's values over all the cells.
void compute_together(const ggml_tensor * op, const ggml_cpu_team & team) {
    float * work = work_floats(team);
    const int64_t unit = op->src[2]->ne[0] % 32 ? 16 : 32;  // a quantized block must stay whole
    Masks known;
    for (int64_t slice = 0; slice < op->ne[3]; slice++) {
        if (slice > 0) {
            team.barrier(team.pool);
        }
        Batch batch(op, known, work + team.ith * thread_floats(op), work + team.nth * thread_floats(op), slice, 0, op->ne[1] * op->ne[2]);
        batch.score(batch.tiles().part(team));
        team.barrier(team.pool);
        for (int thread = 0; thread < team.nth; thread++) {
            batch.raise_peaks(work + thread * thread_floats(op));
        }
        if (const Span own = Span{ 0, batch.values().end / unit }.part(team); own.size()) {
            batch.gather({ own.begin * unit, own.end * unit });
        }
    }
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int64_t kv_heads = op->src[1]->ne[2], slice_rows = op->ne[1] * op->ne[2], head_rows = slice_rows / kv_heads;
    if (kv_heads % team.nth != 0 && mask_columns(op) > 4 * tile_cells &&
        slice_rows <= std::min<int64_t>(shared_rows, team.nth * std::min<int64_t>(rows_at_once(op), own_rows / 2))) {
        return compute_together(op, team);
    }
    float * work = work_floats(team) + team.ith * (thread_floats(op) + score_floats(op));
    const Span own = Span{ 0, ggml_nrows(op) }.part(team);
    const int64_t run = head_rows < own_rows / 2 ? slice_rows : head_rows;  // that a batch stays within
    Masks known;
    for (int64_t row = own.begin, count; row < own.end; row += count) {
        const int64_t left = std::min(own.end - row, run - row % run), batches = (left - 1) / rows_at_once(op) + 1;
        count = std::min(left, ((left - 1) / batches / group_rows + 1) * group_rows);
        Batch batch(op, known, work, work + thread_floats(op), row / slice_rows, row % slice_rows, count);
        batch.score(batch.tiles());
        batch.raise_peaks(work);
        batch.gather(batch.values());
    }
}

bool is_readable(const ggml_tensor * cells) {
    return cells->ne[0] % 16 == 0 && cells->ne[0] <= largest_head &&
           (cells->type == GGML_TYPE_F32 || ggml_get_type_traits(cells->type)->to_float);
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { work_size, compute };
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2];
    return q->type == GGML_TYPE_F32 && is_readable(k) && is_readable(v) && k->ne[2] == v->ne[2] ? &own : nullptr;
}

}  // namespace attention
}  // namespace
}  // namespace stagemesh::kernels
