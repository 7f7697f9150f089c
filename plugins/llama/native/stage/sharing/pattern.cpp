#include "pattern.h"

#include <algorithm>
#include <numeric>

namespace stagemesh {

// The kernels multiply 32 rows at a time, and round 32 activations together.
static int64_t finest_units(int64_t channels) {
    return channels % 32 == 0 && channels >= 256 ? channels / 32 : channels;
}

Origin Origin::of(int64_t channels) {
    return { { 0, channels }, finest_units(channels) };
}

static std::vector<int64_t> channels_of_parts(const Pattern & pattern) {
    std::vector<int64_t> parts;
    const auto &         cuts = pattern.origin->cuts;
    for (size_t i = 1; i < cuts.size(); i++) {
        if (pattern.first < cuts[i] && cuts[i] <= pattern.end) {
            parts.push_back(cuts[i] - cuts[i - 1]);
        }
    }
    return parts;
}

std::vector<int64_t> Pattern::lengths() const {
    std::vector<int64_t> parts = channels_of_parts(*this);
    for (int64_t & part : parts) {
        part = part * period / (end - first);
    }
    return parts;
}

bool Pattern::has_grain(int64_t elements) const {
    const std::vector<int64_t> parts = lengths();
    return std::all_of(parts.begin(), parts.end(), [&](int64_t part) { return part % (elements * origin->units) == 0; });
}

int64_t inner_size(const ggml_tensor * tensor, int axis) {
    return std::accumulate(tensor->ne, tensor->ne + axis, int64_t(1), std::multiplies());
}

bool Fitter::divide(const Pattern & pattern, int64_t count) {
    int64_t &     units  = pattern.origin->units;
    const int64_t common = std::gcd(units, count);
    if (common < units && learning && common > 1) {
        units   = common;
        changed = true;
    }
    return common == units;
}

bool Fitter::cut(const Pattern & pattern, int64_t at) {
    const int64_t scaled = at * (pattern.end - pattern.first), channel = pattern.first + scaled / pattern.period;
    if (scaled % pattern.period != 0) {
        return false;
    }
    auto &     cuts = pattern.origin->cuts;
    const auto next = std::lower_bound(cuts.begin(), cuts.end(), channel);
    if (*next == channel) {
        return true;
    }
    if (!learning || !divide(pattern, finest_units(std::gcd(channel - next[-1], *next - channel)))) {
        return false;
    }
    cuts.insert(next, channel);
    return changed = true;
}

bool Fitter::group(const Pattern & pattern, int64_t elements) {
    const int64_t size   = (pattern.end - pattern.first) * elements;
    int64_t       groups = 0;
    for (const int64_t channels : channels_of_parts(pattern)) {
        if (channels * pattern.period % size != 0) {
            return false;
        }
        groups = std::gcd(groups, channels * pattern.period / size);
    }
    return divide(pattern, groups);
}

bool Fitter::unify(const Pattern & a, const Pattern & b) {
    const auto [shorter, longer] = std::minmax(a.period, b.period);
    const auto copy_cuts         = [&, end = longer](const Pattern & from, const Pattern & to) {
        const auto parts = from.lengths();
        bool       made  = true;
        for (int64_t at = 0, i = 0; made && at < end; at += parts[i++ % parts.size()]) {
            made = cut(to, at % to.period);
        }
        return made;
    };
    return longer % shorter == 0 && group(a, 1) && group(b, 1) && copy_cuts(a, b) && copy_cuts(b, a) && same_units(a, b);
}

std::optional<Sight> Fitter::see(const Pattern & memory, const ggml_tensor * tensor, const int64_t * strides, int64_t offset) {
    // An axis that steps over whole periods changes no unit. Of the others, all but the widest must stay within one.
    int     axis  = -1;
    int64_t reach = 0;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        if (tensor->ne[i] > 1 && strides[i] % memory.period != 0) {
            axis = axis < 0 || strides[i] > strides[axis] ? i : axis;
            reach += (tensor->ne[i] - 1) * strides[i];
        }
    }
    if (axis < 0 || memory.period % strides[axis] != 0) {
        return std::nullopt;
    }
    const int64_t step = strides[axis], length = tensor->ne[axis] * step;
    const int64_t start = offset % memory.period / step * step, end = std::min(start + length, memory.period);
    const bool    fits  = start + length <= memory.period || (start == 0 && length % memory.period == 0);
    if (!fits || offset % step + reach >= length || !cut(memory, start) || !cut(memory, end)) {
        return std::nullopt;
    }
    const auto    channel = [&](int64_t at) { return memory.first + at * (memory.end - memory.first) / memory.period; };
    const Pattern covered = { memory.origin, channel(start), channel(end), end - start };
    if (!group(covered, step)) {
        return std::nullopt;
    }
    return Sight{ axis, covered.stretched(covered.period / step * inner_size(tensor, axis)) };
}

std::optional<Sight> Fitter::view(const Pattern & memory, const ggml_tensor * tensor, int64_t offset) {
    int64_t strides[GGML_MAX_DIMS];
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        strides[i] = tensor->nb[i] == ggml_type_size(tensor->type) ? 1 : elements_in(tensor, tensor->nb[i]);
    }
    return see(memory, tensor, strides, offset);
}

std::optional<Sight> Fitter::shape(const Pattern & pattern, const ggml_tensor * tensor) {
    const int64_t strides[] = { 1, inner_size(tensor, 1), inner_size(tensor, 2), inner_size(tensor, 3) };
    return see(pattern, tensor, strides, 0);
}

}  // namespace stagemesh
