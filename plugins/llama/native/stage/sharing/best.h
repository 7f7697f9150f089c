// Most draws can only pick one of the few highest logits, so a follower need send no others.
#pragma once

#include <cstdint>

namespace stagemesh {

struct Best {
    float    logit;
    uint32_t index;
};

// The `count` highest, where the first of equals wins, as in a draw. NaN counts as infinite.
void find_best(const float * logits, int64_t length, Best * best, int64_t count);

// The others become -inf. An index past the end is left out.
void spread_best(const Best * best, int64_t count, float * logits, int64_t length);

}  // namespace stagemesh
