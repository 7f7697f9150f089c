// Ops that take each row by itself.
#pragma once

#include "lanes.h"

namespace stagemesh::kernels {
namespace {

size_t no_work(const ggml_tensor *, int) {
    return 0;
}

INLINE float * row_at(const ggml_tensor * tensor, int64_t row) {
    return floats_at(tensor, row % tensor->ne[1], row / tensor->ne[1] % tensor->ne[2], row / tensor->ne[1] / tensor->ne[2]);
}

bool has_whole_vectors(const ggml_tensor * tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float) && tensor->ne[0] % 16 == 0;
}

namespace rms_norm {

// Squares are summed in doubles, as upstream's are, but in sixteen interleaved sums.
void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int64_t size = op->ne[0];
    const float epsilon = load<float>(op->op_params);
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float * x = row_at(op->src[0], row);
        float * y = row_at(op, row);
        double sums[16] = {};
        for (int64_t i = 0; i < size; i += 16) {
#pragma GCC unroll 1
            for (int j = 0; j < 16; j++) {
                sums[j] += x[i + j] * x[i + j];
            }
        }
        UNROLLED for (int half = 8; half > 0; half /= 2) {
            UNROLLED for (int j = 0; j < half; j++) {
                sums[j] += sums[j + half];
            }
        }
        const float factor = 1 / std::sqrt((float) (sums[0] / size) + epsilon);
        for (int64_t i = 0; i < size; i += lanes) {
            store(y + i, load(x + i) * factor);
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    return has_whole_vectors(op->src[0]) ? &own : nullptr;
}

}  // namespace rms_norm

// Each row times a number of its own, as experts' outputs are weighted. Upstream takes one float at a time.
namespace weighting {

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float *x = row_at(op->src[0], row), weight = *row_at(op->src[1], row);
        float * y = row_at(op, row);
        for (int64_t i = 0; i < op->ne[0]; i += lanes) {
            store(y + i, load(x + i) * weight);
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    const ggml_tensor * weights = op->src[1];
    const bool one_each = weights->type == GGML_TYPE_F32 && weights->ne[0] == 1 && ggml_nrows(weights) == ggml_nrows(op);
    return one_each && has_whole_vectors(op) && has_whole_vectors(op->src[0]) ? &own : nullptr;
}

}  // namespace weighting

// gpt-oss's gate, which upstream computes without vectors.
namespace clamped_gate {

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const float slope = load<float>(op->op_params + 2) * log2_e, limit = load<float>(op->op_params + 3);
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float *gates = row_at(op->src[0], row), *values = row_at(op->src[1], row);
        float * y = row_at(op, row);
        for (int64_t i = 0; i < op->ne[0]; i += lanes) {
            const Floats gate = smaller(splat(limit), load(gates + i));
            const Floats value = larger(splat(-limit), smaller(splat(limit), load(values + i)));
            store(y + i, gate / (1 + power_of_two<0>(smaller(splat(120), gate * -slope))) * (value + 1));
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    const bool fits = op->src[1] && has_whole_vectors(op->src[0]) && has_whole_vectors(op->src[1]);
    return op->op_params[0] == GGML_GLU_OP_SWIGLU_OAI && fits ? &own : nullptr;
}

}  // namespace clamped_gate

// GELU by its tanh formula. Upstream rounds each value to a half, and looks that up in a table.
namespace gelu {

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    constexpr float slope = -2 * 0.797884561f * log2_e;
    const int64_t size = op->ne[0];
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float * from = row_at(op->src[0], row);
        float * y = row_at(op, row);
        for (int64_t i = 0; i < size; i += lanes) {
            const Floats x = load(from + i), exponent = x * fused(x * x, splat(0.044715f * slope), splat(slope));
            const Floats value = x / (1 + power_of_two<0>(smaller(splat(60), exponent)));
            store(y + i, exponent > 60 ? Floats{} : value);
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    return op->op_params[0] == GGML_UNARY_OP_GELU && has_whole_vectors(op->src[0]) ? &own : nullptr;
}

}  // namespace gelu

// The rotation that spreads a quantized cache's outliers. Upstream's reference path multiplies it out.
namespace hadamard {

template <int half> INLINE void butterflies(float * x, int size) {
    for (int first = 0; first < size; first += 2 * half) {
        for (int i = first; i < first + half; i++) {
            const float a = x[i], b = x[i + half];
            x[i] = a + b;
            x[i + half] = a - b;
        }
    }
    if constexpr (half < 512) {
        if (2 * half < size) {
            butterflies<2 * half>(x, size);
        }
    }
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int size = op->ne[0];
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        float * y = row_at(op, row);
        memmove(y, row_at(op->src[1], row), size * sizeof(float));
        butterflies<1>(y, size);
        for (int i = 0; i < size; i += lanes) {
            store(y + i, load(y + i) * (1 / std::sqrt((float) size)));
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    const int64_t size = op->ne[0];
    const bool fits = has_whole_vectors(op->src[1]) && size == op->src[1]->ne[0] && size <= 1024 && (size & (size - 1)) == 0;
    return op->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD && fits ? &own : nullptr;
}

}  // namespace hadamard

// Among equal scores the earlier wins, so the choice does not depend on the masked columns that follow.
namespace top_k {

size_t work_size(const ggml_tensor * op, int threads) {
    return work_bytes(threads * op->src[0]->ne[0]);
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int64_t size = op->src[0]->ne[0], wanted = op->ne[0];
    float * sorted = work_floats(team) + team.ith * size;
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float * scores = row_at(op->src[0], row);
        for (int64_t i = 0; i < size; i++) {
            sorted[i] = std::max(-INFINITY, scores[i]);  // a stale cell may give NaN
        }
        std::nth_element(sorted, sorted + size - wanted, sorted + size);
        const float least = sorted[size - wanted];
        int64_t ties = std::count(sorted + size - wanted, sorted + size, least);
        auto * chosen = (int32_t *) row_at(op, row);
        for (int64_t i = 0; i < size; i++) {
            if (const float score = std::max(-INFINITY, scores[i]); score > least || (score == least && ties-- > 0)) {
                *chosen++ = i;
            }
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { work_size, compute };
    return op->src[0]->type == GGML_TYPE_F32 && op->ne[0] > 0 ? &own : nullptr;
}

}  // namespace top_k

// Experts in the order of their scores, and among equals the earlier first. An expert's place is the
// count of those that beat it, which takes no branch, where a sort would guess half of its own wrong.
namespace ranking {

constexpr int longest = 512;

// An integer in the order of the float. NaN has a place too, so the result is always a permutation.
INLINE Ints key_of(Floats x) {
    const Ints bits = (Ints) (x + 0.0f);  // minus zero becomes zero
    return bits ^ (bits >> 31 & 0x7fffffff);
}

void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const int size = op->ne[0];
    const int32_t flip = op->op_params[0] == GGML_SORT_ORDER_ASC ? -1 : 0;
    Ints lane;
    for (int i = 0; i < lanes; i++) {
        lane[i] = i;
    }
    alignas(64) int32_t keys[longest];
    for (auto [row, end] = Span{ 0, ggml_nrows(op) }.part(team); row < end; row++) {
        const float * scores = row_at(op->src[0], row);
        auto * order = (int32_t *) row_at(op, row);
        for (int i = 0; i < size; i += lanes) {
            const Ints some = key_of(load(scores + i)) ^ flip;
            memcpy(keys + i, &some, sizeof some);
        }
        for (int first = 0; first < size; first += lanes) {
            const Ints own = load<Ints>(keys + first);
            Ints places = {};
            for (int i = 0; i < first; i++) {
                places -= keys[i] >= own;
            }
            for (int i = 0; i < lanes; i++) {
                places -= i < lane ? keys[first + i] >= own : keys[first + i] > own;
            }
            for (int i = first + lanes; i < size; i++) {
                places -= keys[i] > own;
            }
            for (int i = 0; i < lanes; i++) {
                order[places[i]] = first + i;
            }
        }
    }
}

const Kernel * kernel(const ggml_tensor * op) {
    static constexpr Kernel own = { no_work, compute };
    return has_whole_vectors(op->src[0]) && op->ne[0] <= longest ? &own : nullptr;
}

}  // namespace ranking
}  // namespace
}  // namespace stagemesh::kernels
