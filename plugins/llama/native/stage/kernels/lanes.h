// What follows from an instruction set's vectors. A floats_*.cpp defines these before it:
//
//   lanes, registers, Floats, Ints
//   splat, fused (a b + c, rounded once), larger, rounded (to the nearest integer), any (lane is not zero)
//   from_halves, from_shorts, from_bytes: `lanes` signed values, widened
//   read_columns: four floats of each of `lanes` rows, as four vectors with one float of each row
#pragma once

namespace stagemesh::kernels {
namespace {

constexpr int line_floats = 16;

template <typename Vector = Floats> INLINE Vector load(const void * at) {
    Vector x;
    memcpy(&x, at, sizeof x);
    return x;
}

INLINE void store(float * at, Floats x) {
    memcpy(at, &x, sizeof x);
}

INLINE Floats smaller(Floats a, Floats b) {
    return a < b ? a : b;
}

INLINE Floats to_floats(Ints x) {
    return __builtin_convertvector(x, Floats);
}

constexpr float log2_e = 1.44269504f;

// 2 to the x, times 2 to the `shift`, to a part in five million. It is zero below -80, which keeps
// slow subnormal numbers out of later sums.
template <int shift> INLINE Floats power_of_two(Floats x) {
    const Floats rounder = splat(0x1.8p23f + shift);  // adding it leaves an integer in the low bits
    const Floats shifted = x + rounder, rest = x - (shifted - rounder);
    Floats series = splat(0.00132647272f);
    UNROLLED for (const float term : { 0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f }) {
        series = fused(series, rest, splat(term));
    }
    return x < -80 ? Floats{} : (Floats) ((Ints) series + ((Ints) shifted << 23));
}

INLINE float * work_floats(const ggml_cpu_team & team) {
    return (float *) GGML_PAD((uintptr_t) team.work, line_floats * sizeof(float));
}

INLINE size_t work_bytes(size_t floats) {
    return (floats + line_floats) * sizeof(float);
}

INLINE float * floats_at(const ggml_tensor * tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    return (float *) ((char *) tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

struct Span {
    int64_t begin = INT32_MAX, end = 0;

    int64_t size() const { return std::max<int64_t>(end - begin, 0); }

    bool has(int64_t i) const { return begin <= i && i < end; }

    bool meets(Span other) const { return begin < other.end && other.begin < end; }

    void cover(Span other) {
        begin = std::min(begin, other.begin);
        end = std::max(end, other.end);
    }

    // A thread's even share.
    Span part(const ggml_cpu_team & team) const {
        return { begin + size() * team.ith / team.nth, begin + size() * (team.ith + 1) / team.nth };
    }
};

// to[column][row] = from[row][column]. The rows are a multiple of `lanes`.
// Meanwhile it fetches a quarter as many floats from `ahead`, if that is given.
INLINE void transpose(const float * from, size_t from_stride, int rows, int columns, float * to, size_t to_stride,
                      const float * ahead = nullptr) {
    for (int row = 0; row < rows; row += lanes) {
        int column = 0;
        for (; column + 4 <= columns; column += 4) {
            if (ahead) {
                __builtin_prefetch(ahead);
                ahead += lanes;
            }
            Floats x[4];
            read_columns(from + row * from_stride + column, from_stride, x);
            UNROLLED for (int i = 0; i < 4; i++) {
                store(to + (column + i) * to_stride + row, x[i]);
            }
        }
        for (; column < columns; column++) {
            for (int i = row; i < row + lanes; i++) {
                to[column * to_stride + i] = from[i * from_stride + column];
            }
        }
    }
}

}  // namespace
}  // namespace stagemesh::kernels
