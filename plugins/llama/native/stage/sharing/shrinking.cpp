#include "shrinking.h"

#include "../levels.h"

#include <algorithm>
#include <cstring>

namespace stagemesh {

static std::array<int64_t, GGML_MAX_DIMS> shrunk_shape(const ggml_tensor * tensor, const Sight & sight, Run run) {
    std::array<int64_t, GGML_MAX_DIMS> ne;
    std::copy_n(tensor->ne, GGML_MAX_DIMS, ne.begin());
    ne[sight.axis] = ne[sight.axis] / sight.pattern.origin->units * run.size();
    return ne;
}

static ggml_tensor * strided_view(ggml_context * context, ggml_tensor * of, const int64_t * ne, const size_t * nb, size_t offset) {
    ggml_tensor * view = ggml_view_4d(context, of, ne[0], ne[1], ne[2], ne[3], nb[1], nb[2], nb[3], offset);
    view->nb[0]        = nb[0];
    return view;
}

ggml_tensor * Shrinker::of(ggml_tensor * tensor, Run run) {
    if (tensor->op == GGML_OP_NONE) {
        return static_cast<ggml_tensor *>(tensor->extra);
    }
    ggml_tensor *& known = made[{ tensor, run.first, run.end }];
    if (!known) {
        known = ggml_set_name(Levels::is_view(tensor) ? view(tensor, run) : node(tensor, run), tensor->name);
    }
    return known;
}

ggml_tensor * Shrinker::made_of(const ggml_tensor * tensor) const {
    const auto found = made.lower_bound({ tensor, 0, 0 });
    return found != made.end() && std::get<0>(found->first) == tensor ? found->second : nullptr;
}

// A share's memory is the whole one's with the other units left out. So every step over all the units shrinks alike.
ggml_tensor * Shrinker::view(ggml_tensor * tensor, Run run) {
    const Sight   sight  = division.sight_of(tensor).value();
    const auto [memory, offset] = division.memory_of(tensor);
    const size_t  period = ggml_row_size(tensor->type, memory.period), step = tensor->nb[sight.axis];
    const size_t  inner  = ggml_row_size(tensor->type, offset) % step;
    const auto    shrunk = [&, units = memory.origin->units](size_t bytes) { return bytes / units * run.size(); };

    size_t nb[GGML_MAX_DIMS];
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        const bool over_all = tensor->nb[i] % period == 0 || tensor->nb[i] >= step * tensor->ne[sight.axis];
        nb[i]               = over_all ? shrunk(tensor->nb[i]) : tensor->nb[i];
    }
    return strided_view(context, of(tensor->view_src, run), shrunk_shape(tensor, sight, run).data(), nb,
                        shrunk(tensor->view_offs - inner) + inner);
}

ggml_tensor * Shrinker::node(ggml_tensor * tensor, Run run) {
    const Division::Divided & own = division.divided.at(tensor);

    ggml_tensor * copy = tensor->view_src ? view(tensor, run) :
                                            ggml_new_tensor(context, tensor->type, GGML_MAX_DIMS, shrunk_shape(tensor, own.sight, run).data());
    copy->op = tensor->op;
    memcpy(copy->op_params, tensor->op_params, sizeof copy->op_params);
    // GPUs want their sources aligned, and so copied.
    const bool strided = share.alike && (tensor->op == GGML_OP_ADD || tensor->op == GGML_OP_MUL || tensor->op == GGML_OP_ADD_ID);
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        ggml_tensor * source = tensor->src[i];
        copy->src[i]         = source == tensor              ? copy :
                               !own.sources[i]               ? source :
                               division.is_scattered(source) ? of(source, run) :
                                                               take(source, own.sources[i], run, strided);
    }
    if (is_product(tensor) && !own.sources[1]) {
        copy->src[0] = rows(tensor->src[0], *own.sight.pattern.origin, run);
    }
    return copy;
}

ggml_tensor * Shrinker::rows(const ggml_tensor * matrix, const Origin & origin, Run run) {
    ggml_tensor * slice = share.weights.slice_of(matrix->name);
    const Run     held  = share.own(origin);
    const int64_t unit  = matrix->ne[1] / origin.units;
    return run.size() == held.size() ? slice :
                                       ggml_view_3d(context, slice, slice->ne[0], unit * run.size(), slice->ne[2], slice->nb[1],
                                                    slice->nb[2], unit * (run.first - held.first) * slice->nb[1]);
}

// The share of a tensor that every node has whole, such as a bias.
ggml_tensor * Shrinker::take(ggml_tensor * whole, const Pattern & pattern, Run run, bool strided) {
    const Sight   sight = Fitter(false).shape(pattern, whole).value();
    const auto    ne    = shrunk_shape(whole, sight, run);
    const int64_t units = pattern.origin->units;
    auto          parts = pattern.lengths();
    if (parts[0] == inner_size(whole, sight.axis + 1)) {
        const size_t  offset = whole->ne[sight.axis] / units * run.first * whole->nb[sight.axis];
        ggml_tensor * view   = strided_view(context, base_of(whole), ne.data(), whole->nb, whole->view_offs + offset);
        return strided ? view : ggml_cont(context, view);
    }
    int64_t period = pattern.period;
    if (std::equal(parts.begin() + 1, parts.end(), parts.begin())) {
        parts.resize(1);
        period = parts[0];
    }
    whole                = ggml_is_contiguous(whole) ? whole : ggml_cont(context, whole);
    const size_t  size   = ggml_element_size(whole);
    ggml_tensor * joined = nullptr;
    int64_t       start  = 0;
    for (const int64_t part : parts) {
        ggml_tensor * own = ggml_view_2d(context, whole, part / units * run.size(), ggml_nelements(whole) / period, period * size,
                                         (start + part / units * run.first) * size);
        joined            = joined ? ggml_concat(context, joined, own, 0) : own;
        start += part;
    }
    return ggml_reshape_4d(context, parts.size() > 1 ? joined : ggml_cont(context, joined), ne[0], ne[1], ne[2], ne[3]);
}

}  // namespace stagemesh
