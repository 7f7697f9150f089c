// The window kernels round activations to 8 bits before they multiply quantized weights by them. So what
// only such products read can travel in 8 bits too: rounding it again gives the same bits as once.
#pragma once

#include <cstdint>

namespace stagemesh {

struct Rounded {
    static constexpr int SIZE = 32;

    float  peak;
    int8_t values[SIZE];
};

void round_runs(const float * floats, Rounded * runs, int64_t count);
void restore_runs(const Rounded * runs, float * floats, int64_t count);

}  // namespace stagemesh
