#include "rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

// The kernels are off on an x86-64 CPU without these, and then nothing is rounded.
#ifdef __x86_64__
#    define VECTORIZED __attribute__((target("avx2,fma")))
#else
#    define VECTORIZED
#endif

namespace stagemesh {

template <typename To, typename From> static inline To bits_of(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Step for step as in kernels/products/activations.h.
VECTORIZED void round_runs(const float * __restrict floats, Rounded * __restrict runs, int64_t count) {
    constexpr float integer_base = 0x1.8p23f;
    for (; count > 0; count--, floats += Rounded::SIZE, runs++) {
        int32_t peak_bits = 0;
#pragma GCC unroll 1
        for (int i = 0; i < Rounded::SIZE; i++) {
            peak_bits = std::max(peak_bits, bits_of<int32_t>(floats[i]) & 0x7fffffff);
        }
        runs->peak         = bits_of<float>(peak_bits);
        const float factor = runs->peak > 1e-30f ? 127 / runs->peak : 0;
#pragma GCC unroll 1
        for (int i = 0; i < Rounded::SIZE; i++) {
            runs->values[i] = bits_of<uint32_t>(__builtin_fmaf(floats[i], factor, integer_base));
        }
    }
}

VECTORIZED void restore_runs(const Rounded * __restrict runs, float * __restrict floats, int64_t count) {
    static_assert(127 * (1.0f / 127) == 1, "a run's peak must come back as it was");
    for (; count > 0; count--, floats += Rounded::SIZE, runs++) {
        const float peak = runs->peak;
#pragma GCC unroll 1
        for (int i = 0; i < Rounded::SIZE; i++) {
            floats[i] = runs->values[i] * (1.0f / 127) * peak;
        }
    }
}

}  // namespace stagemesh
