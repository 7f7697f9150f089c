// The ops of recurrent layers. Each takes its tokens one by one, so a window has the bits of single tokens.
//
// A state is cut into strips that stay in the first-level cache for the whole window. A strip is
// transposed, so that a vector's lanes are different outputs and each is summed in order.
#pragma once

#include "lanes.h"

namespace stagemesh::kernels {
namespace {

constexpr int largest_state = 256;  // the length of one of its rows

// `vectors` vectors' worth of a state's rows.
template <int vectors> struct Strip {
    static constexpr int rows = vectors * lanes;

    Floats columns[largest_state][vectors];
    const float * next;

    // The strip that follows in memory is fetched in quarters, so that memory is never idle. This takes the first.
    INLINE void read(const float * from, int size) {
        next = from + rows * size;
        transpose(from, size, rows, size, (float *) columns, rows, next);
    }

    // A pass over the columns takes the second or the third.
    INLINE void fetch(int quarter, int column, int size) const { __builtin_prefetch(next + (quarter * size + column) * (rows / 4)); }

    INLINE void write(float * to, int size) const {
        transpose((const float *) columns, rows, size, rows, to, size, next + 3 * size * (rows / 4));
    }
};

// Where each sequence's state is read and written. Upstream's op puts it after its outputs.
// If src[7] is set, that is the cache: src[6] has the rows to read, and op_params[1] the first to write.
class States {
  public:
    States(const ggml_tensor * op, const ggml_tensor * given, int64_t outputs, int64_t sequences) :
        op(op),
        cache(op->src[7]),
        from((const float *) (cache ? cache : given)->data),
        rows(op->src[6] ? (const int32_t *) op->src[6]->data : nullptr),
        size(given->ne[0] * given->ne[1] * given->ne[2]),
        sequences(sequences),
        to((float *) op->data + outputs) {
        // A state that moves to another row could overwrite one that is yet to be read.
        bool stay = cache;
        for (int64_t i = 0; stay && i < sequences; i++) {
            stay = rows[i] == op->op_params[1] + i;
        }
        to = stay ? floats_at(cache, op->op_params[1]) : to;
    }

    const float * before(int64_t sequence) const { return from + (rows ? rows[sequence] : sequence) * size; }

    float * after(int64_t sequence) const { return to + sequence * size; }

    void finish(const ggml_cpu_team & team) const {
        if (float * stored = cache ? floats_at(cache, op->op_params[1]) : to; stored != to) {
            team.barrier(team.pool);
            const Span own = Span{ 0, sequences * size }.part(team);
            std::copy(to + own.begin, to + own.end, stored + own.begin);
        }
    }

  private:
    const ggml_tensor *op, *cache;
    const float * from;
    const int32_t * rows;
    const int64_t size, sequences;
    float * to;
};

// state = state * decay + (v - state * decay . k) * beta (x) k, and the output is state . q
namespace delta_net {

// A head's inputs for one token, each a row long. `decayed` is the key times the decay.
enum { query, key, decay, decayed, value, parts };

size_t thread_floats(const ggml_tensor * op) {
    return (op->src[2]->ne[2] + 1) * parts * op->src[2]->ne[0];
}

void gather_inputs(const ggml_tensor * op, int64_t head, int64_t sequence, float * inputs) {
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *gate = op->src[3];
    const int size = v->ne[0];
    for (int64_t t = 0; t < v->ne[2]; t++, inputs += parts * size) {
        const float * queries = floats_at(q, head % q->ne[1], t, sequence * q->ne[3] / v->ne[3]);
        const float * keys = floats_at(k, head % k->ne[1], t, sequence * k->ne[3] / v->ne[3]);
        const float * gates = floats_at(gate, head, t, sequence);
        const Floats whole = power_of_two<0>(splat(gates[0] * log2_e));
        for (int i = 0; i < size; i += lanes) {
            const Floats kept = gate->ne[0] == 1 ? whole : power_of_two<0>(load(gates + i) * log2_e);
            store(inputs + query * size + i, load(queries + i));
            store(inputs + key * size + i, load(keys + i));
            store(inputs + value * size + i, load(floats_at(v, head, t, sequence) + i));
            store(inputs + decay * size + i, kept);
            store(inputs + decayed * size + i, kept * load(keys + i));
        }
    }
    std::fill_n(inputs, parts * size, 0.0f);  // the last token looks ahead too
}

// One pass over the strip updates it, reads it with the query, and reads it with the next token's key.
void run_strip(const ggml_tensor * op, int64_t head, int64_t sequence, int first, const float * inputs, Strip<2> & strip) {
    const ggml_tensor * v = op->src[2];
    const int size = v->ne[0];
    Floats recalled[2] = {};
    for (int i = 0; i < size; i++) {
        strip.fetch(1, i, size);
        UNROLLED for (int j = 0; j < 2; j++) {
            recalled[j] = fused(strip.columns[i][j], splat(inputs[decayed * size + i]), recalled[j]);
        }
    }
    for (int64_t t = 0; t < v->ne[2]; t++, inputs += parts * size) {
        Floats change[2], output[2] = {};
        UNROLLED for (int j = 0; j < 2; j++) {
            change[j] = (load(inputs + value * size + first + j * lanes) - recalled[j]) * *floats_at(op->src[4], head, t, sequence);
            recalled[j] = Floats{};
        }
#pragma GCC unroll 4
        for (int i = 0; i < size; i++) {
            strip.fetch(2, i, size);
            UNROLLED for (int j = 0; j < 2; j++) {
                const Floats x = fused(change[j], splat(inputs[key * size + i]), strip.columns[i][j] * inputs[decay * size + i]);
                strip.columns[i][j] = x;
                output[j] = fused(x, splat(inputs[query * size + i]), output[j]);
                recalled[j] = fused(x, splat(inputs[(parts + decayed) * size + i]), recalled[j]);
            }
        }
        float * result = (float *) op->data + ((sequence * v->ne[2] + t) * v->ne[1] + head) * size + first;
        UNROLLED for (int j = 0; j < 2; j++) {
            store(result + j * lanes, output[j] * (1 / std::sqrt((float) size)));
        }
    }
}

size_t work_size(const ggml_tensor * op, int threads) {
    return work_bytes(threads * thread_floats(op));
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const ggml_tensor * v = op->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1];
    float * inputs = work_floats(team) + team.ith * thread_floats(op);
    const States states(op, op->src[5], ggml_nelements(v), v->ne[3]);
    Strip<2> strip;
    for (auto [at, end] = Span{ 0, heads * v->ne[3] }.part(team); at < end; at++) {
        const float * before = states.before(at / heads) + at % heads * size * size;
        float * after = states.after(at / heads) + at % heads * size * size;
        gather_inputs(op, at % heads, at / heads, inputs);
        for (int first = 0; first < size; first += strip.rows) {
            strip.read(before + first * size, size);
            run_strip(op, at % heads, at / heads, first, inputs, strip);
            strip.write(after + first * size, size);
        }
    }
    states.finish(team);
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { work_size, compute };
    const int64_t size = op->src[2]->ne[0], snapshots = op->op_params[0];
    return size % 32 == 0 && size <= largest_state && snapshots == 1 ? &own : nullptr;
}

}  // namespace delta_net

// Mamba-2: state = state * decay + x * step (x) B, and the output is state . C
namespace scan {

template <int vectors>
void run_strip(ggml_tensor * op, const States & states, int64_t head, int64_t sequence, int first, const float * steps) {
    const ggml_tensor * x = op->src[1];
    const int size = op->src[0]->ne[0];
    const int64_t offset = (head * x->ne[0] + first) * size;
    const int64_t group = head / (x->ne[1] / op->src[4]->ne[1]);
    Strip<vectors> strip;
    strip.read(states.before(sequence) + offset, size);
    for (int64_t t = 0; t < x->ne[2]; t++) {
        const float *b = floats_at(op->src[4], group, t, sequence), *c = floats_at(op->src[5], group, t, sequence);
        const float decay = steps[2 * t + 1];
        Floats change[vectors], output[vectors] = {};
        UNROLLED for (int j = 0; j < vectors; j++) {
            change[j] = load(floats_at(x, head, t, sequence) + first + j * lanes) * steps[2 * t];
        }
#pragma GCC unroll 4
        for (int i = 0; i < size; i++) {
            strip.fetch(1, i, size);
            strip.fetch(2, i, size);
            UNROLLED for (int j = 0; j < vectors; j++) {
                strip.columns[i][j] = fused(change[j], splat(b[i]), strip.columns[i][j] * decay);
                output[j] = fused(strip.columns[i][j], splat(c[i]), output[j]);
            }
        }
        UNROLLED for (int j = 0; j < vectors; j++) {
            store((float *) op->data + ((sequence * x->ne[2] + t) * x->ne[1] + head) * x->ne[0] + first + j * lanes, output[j]);
        }
    }
    strip.write(states.after(sequence) + offset, size);
}

size_t thread_floats(const ggml_tensor * op) {
    return GGML_PAD(2 * op->src[1]->ne[2], line_floats);
}

size_t work_size(const ggml_tensor * op, int threads) {
    return work_bytes(threads * thread_floats(op));
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const ggml_tensor * x = op->src[1];
    float * steps = work_floats(team) + team.ith * thread_floats(op);  // each token's step, and its decay
    const States states(op, op->src[0], ggml_nelements(x), x->ne[3]);
    for (auto [at, end] = Span{ 0, x->ne[1] * x->ne[3] }.part(team); at < end; at++) {
        const int64_t head = at % x->ne[1], sequence = at / x->ne[1];
        for (int64_t t = 0; t < x->ne[2]; t++) {
            const float raw = floats_at(op->src[2], t, sequence)[head];
            steps[2 * t] = raw > 20 ? raw : std::log(1 + std::exp(raw));
            steps[2 * t + 1] = std::exp(steps[2 * t] * *floats_at(op->src[3], head));
        }
        int first = 0;
        for (; first + 2 * lanes <= x->ne[0]; first += 2 * lanes) {
            run_strip<2>(op, states, head, sequence, first, steps);
        }
        if (first < x->ne[0]) {
            run_strip<1>(op, states, head, sequence, first, steps);
        }
    }
    states.finish(team);
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { work_size, compute };
    const int64_t size = op->src[0]->ne[0], snapshots = op->op_params[0];
    const bool fits = size % 16 == 0 && size <= largest_state && op->src[1]->ne[0] % 16 == 0;
    return fits && op->src[3]->ne[0] == 1 && snapshots == 1 ? &own : nullptr;
}

}  // namespace scan

// A short convolution of each channel by itself. Its input has a row for each channel.
namespace convolution {

constexpr int channels = 64;  // at a time

size_t thread_floats(const ggml_tensor * op) {
    return (op->src[0]->ne[0] + op->src[1]->ne[0]) * channels;
}

size_t work_size(const ggml_tensor * op, int threads) {
    return work_bytes(threads * thread_floats(op));
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int length = op->src[0]->ne[0], taps = op->src[1]->ne[0];
    const int64_t blocks = (op->ne[0] + channels - 1) / channels;
    float *weights = work_floats(team) + team.ith * thread_floats(op), *inputs = weights + taps * channels;
    for (auto [at, end] = Span{ 0, blocks * op->ne[2] }.part(team); at < end; at++) {
        const int64_t first = at % blocks * channels, count = std::min<int64_t>(channels, op->ne[0] - first);
        for (int i = 0; i < taps * channels; i += line_floats) {  // the weights, unlike the inputs, come from memory
            __builtin_prefetch(floats_at(op->src[1], first + 4 * channels) + i);
        }
        transpose(floats_at(op->src[1], first), taps, count, taps, weights, channels);
        transpose(floats_at(op->src[0], first, at / blocks), length, count, length, inputs, channels);
        for (int64_t t = 0; t < op->ne[1]; t++) {
            for (int i = 0; i < count; i += lanes) {
                Floats sum = {};
                for (int tap = 0; tap < taps; tap++) {
                    sum = fused(load(inputs + (t + tap) * channels + i), load(weights + tap * channels + i), sum);
                }
                store(floats_at(op, t, at / blocks) + first + i, sum);
            }
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { work_size, compute };
    const ggml_tensor *input = op->src[0], *weights = op->src[1];
    const bool plain = input->type == GGML_TYPE_F32 && weights->type == GGML_TYPE_F32 && ggml_is_contiguous(input) && ggml_is_contiguous(weights);
    return plain && op->ne[0] % 16 == 0 ? &own : nullptr;
}

}  // namespace convolution
}  // namespace
}  // namespace stagemesh::kernels
