// Says which elements of a tensor belong to which unit, and follows that through views.
//
// A divided weight or cache is an origin. Its channels are cut into parts, such as queries, keys and
// values, and every part into the same number of equal units, such as heads. A node owns one run of
// units in every part. Whatever is computed from an origin with no sum across channels has its pattern.
#pragma once

#include "ggml.h"
#include "support.h"

#include <map>
#include <optional>
#include <vector>

namespace stagemesh {

struct Origin {
    std::vector<int64_t> cuts;  // from 0 to the number of channels
    int64_t              units;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Origin, cuts, units)

    // With one part, and units as small as suit the kernels.
    static Origin of(int64_t channels);
};

// Some of an origin's parts, stretched over `period` elements and repeated from there on.
struct Pattern {
    Origin * origin = nullptr;
    int64_t  first = 0, end = 0, period = 0;

    static Pattern of(Origin & origin) { return { &origin, 0, origin.cuts.back(), origin.cuts.back() }; }

    explicit operator bool() const { return origin; }

    Pattern stretched(int64_t elements) const { return { origin, first, end, elements }; }

    // Of each part, in elements.
    std::vector<int64_t> lengths() const;

    // Whether each unit of each part is a multiple of so many elements.
    bool has_grain(int64_t elements) const;
};

// How a tensor divides: along one axis, and with this pattern if its elements are counted in order.
struct Sight {
    int     axis;
    Pattern pattern;
};

// The elements in one step along an axis, if the tensor were contiguous.
int64_t inner_size(const ggml_tensor * tensor, int axis);

// Each of these is false, or empty, if the pattern does not allow it. While a survey is `learning`,
// they first refine the origins until it does, as long as two units are left.
class Fitter {
  public:
    explicit Fitter(bool learning) : learning(learning) {}

    const bool learning;
    bool       changed = false;

    // A part starts at this element.
    bool cut(const Pattern & pattern, int64_t at);

    // No unit splits a group of so many elements.
    bool group(const Pattern & pattern, int64_t elements);

    bool same_units(const Pattern & a, const Pattern & b) { return divide(a, b.origin->units) && divide(b, a.origin->units); }

    bool unify(const Pattern & a, const Pattern & b);

    // A view that starts `offset` elements into memory with this pattern.
    std::optional<Sight> view(const Pattern & memory, const ggml_tensor * tensor, int64_t offset);

    // A contiguous tensor of this one's shape.
    std::optional<Sight> shape(const Pattern & pattern, const ggml_tensor * tensor);

  private:
    // The number of units divides `count`.
    bool divide(const Pattern & pattern, int64_t count);

    std::optional<Sight> see(const Pattern & memory, const ggml_tensor * tensor, const int64_t * strides, int64_t offset);
};

inline int64_t elements_in(const ggml_tensor * tensor, size_t bytes) {
    return bytes / ggml_type_size(tensor->type) * ggml_blck_size(tensor->type);
}

}  // namespace stagemesh
