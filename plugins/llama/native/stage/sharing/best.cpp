#include "best.h"

#include <algorithm>
#include <cmath>

namespace stagemesh {

void find_best(const float * logits, int64_t length, Best * best, int64_t count) {
    const auto at       = [&](int64_t i) { return Best{ std::isnan(logits[i]) ? INFINITY : logits[i], uint32_t(i) }; };
    const auto likelier = [](const Best & a, const Best & b) { return a.logit > b.logit || (a.logit == b.logit && a.index < b.index); };
    for (int64_t i = 0; i < count; i++) {
        best[i] = at(i);
    }
    std::make_heap(best, best + count, likelier);
    float least = best->logit;
    for (int64_t i = count; i < length; i++) {
        if (!(logits[i] <= least)) {
            std::pop_heap(best, best + count, likelier);
            best[count - 1] = at(i);
            std::push_heap(best, best + count, likelier);
            least = best->logit;
        }
    }
}

void spread_best(const Best * best, int64_t count, float * logits, int64_t length) {
    std::fill_n(logits, length, -INFINITY);
    std::for_each_n(best, count, [&](const Best & each) {
        if (each.index < length) {
            logits[each.index] = each.logit;
        }
    });
}

}  // namespace stagemesh
