// For each op that can work on a share, the axis along which its sources and its result divide.
#include "division.h"
#include "ggml-impl.h"

namespace stagemesh {
namespace {

// Upstream computes a row's last few elements by other instructions, which round otherwise.
constexpr int64_t VECTOR = 16;

class Rule {
  public:
    Rule(const ggml_tensor * node, int lead, const Sight & seen, Fitter & fitter) :
        node(node), lead(lead), axis(seen.axis), seen(seen.pattern), fitter(fitter),
        repeats(inner_size(node->src[lead], axis + 1) / seen.pattern.period) {}

    std::optional<Division::Divided> apply() {
        const Pattern result = result_of_op();
        const auto    sight  = result && sound ? fitter.shape(result, node) : std::nullopt;
        if (!sight) {
            return std::nullopt;
        }
        own.sight = *sight;
        return own;
    }

  private:
    // The lead's pattern, on an axis of another tensor.
    Pattern on(const ggml_tensor * tensor, int other) {
        sound &= tensor->ne[other] % repeats == 0;
        return seen.stretched(inner_size(tensor, other + 1) / repeats);
    }

    void read(int source, int other) { own.sources[source] = on(node->src[source], other); }

    bool is(int source, int other) const { return lead == source && axis == other; }

    // Of an op that keeps the lead's axis, in these sources too unless they are broadcast along it.
    Pattern along(std::initializer_list<int> sources) {
        for (const int i : sources) {
            if (node->src[i] && node->src[i]->ne[axis] > 1) {
                sound &= node->src[i]->ne[axis] == node->ne[axis];
                read(i, axis);
            }
        }
        return own.sources[lead] ? on(node, axis) : Pattern();
    }

    Pattern vectors(const Pattern & result) { return result && (axis > 0 || fitter.group(result, VECTOR)) ? result : Pattern(); }

    Pattern result_of_op() {
        switch (node->op) {
            case GGML_OP_ADD:
            case GGML_OP_SUB:
            case GGML_OP_MUL:
            case GGML_OP_DIV: return along({ 0, 1 });
            case GGML_OP_ADD_ID: return axis == 0 ? along({ 0, 1 }) : Pattern();
            case GGML_OP_REPEAT:
            case GGML_OP_FILL: return along({ 0 });
            case GGML_OP_UNARY:
            case GGML_OP_SCALE:
            case GGML_OP_CLAMP:
            case GGML_OP_SQR:
            case GGML_OP_SQRT:
            case GGML_OP_LEAKY_RELU: return vectors(along({ 0 }));
            case GGML_OP_GLU: return vectors(node->src[1] ? along({ 0, 1 }) : halves());
            case GGML_OP_NORM:
            case GGML_OP_RMS_NORM:
            case GGML_OP_L2_NORM:
            case GGML_OP_SUM_ROWS: return axis > 0 ? along({ 0 }) : Pattern();
            case GGML_OP_ROPE: return axis == 1 ? along({ 0 }) : Pattern();
            case GGML_OP_GET_ROWS: return axis == 0 ? along({ 0 }) : Pattern();
            case GGML_OP_SET_ROWS: return axis == 0 ? along({ 0, 2 }) : Pattern();
            case GGML_OP_CONCAT: return axis != node->op_params[0] ? along({ 0, 1 }) : Pattern();
            case GGML_OP_MUL_MAT: return axis > 0 && node->op_params[1] != GGML_HINT_NONE ? along({ 1 }) : Pattern();
            case GGML_OP_CONT:
            case GGML_OP_DUP:
            case GGML_OP_CPY: return copy();
            case GGML_OP_FLASH_ATTN_EXT: return attention();
            case GGML_OP_SSM_CONV: return convolution();
            case GGML_OP_GATED_DELTA_NET: return delta_net();
            default: return {};
        }
    }

    Pattern copy() {
        own.sources[0] = seen;
        own.sources[1] = node->view_src ? seen : Pattern();
        return seen;
    }

    // Gates and values in one row.
    Pattern halves() {
        const int64_t half = seen.period / 2, middle = (seen.first + seen.end) / 2;
        const Pattern gates = { seen.origin, seen.first, middle, half }, values = { seen.origin, middle, seen.end, half };
        own.sources[0]      = seen;
        return axis == 0 && repeats == 1 && fitter.cut(seen, half) && fitter.unify(gates, values) ? gates : Pattern();
    }

    // Queries share their keys' heads in runs, so any share of those heads will do. ALiBi goes by a head's number.
    Pattern attention() {
        const ggml_tensor *mask = node->src[3], *sinks = node->src[4];
        if (lead > 2 || axis != 2 || repeats > 1 || ggml_get_op_params_f32(node, 1) != 0 || (mask && mask->ne[2] > 1)) {
            return {};
        }
        for (const int i : { 0, 1, 2 }) {
            if (node->src[i]->ne[2] > 1) {
                read(i, 2);
            }
        }
        if (sinks) {
            read(4, 0);
        }
        return on(node, 1);
    }

    Pattern convolution() {
        if (!is(0, 1)) {
            return {};
        }
        read(0, 1);
        read(1, 1);
        return fitter.group(on(node, 0), VECTOR) ? on(node, 0) : Pattern();
    }

    // Values take the keys' heads in turn, over and over, so each round of them is a part.
    Pattern delta_net() {
        const ggml_tensor * values = node->src[2];
        if (!is(0, 1) || repeats > 1 || seen.lengths().size() > 1 || node->src[1]->ne[1] != node->src[0]->ne[1]) {
            return {};
        }
        read(0, 1);
        read(1, 1);
        repeats = values->ne[1] / node->src[0]->ne[1];
        for (const int i : { 2, 3, 4 }) {
            read(i, 1);
        }
        read(5, 2);
        own.tail    = own.sources[5];
        own.tail_at = ggml_nelements(values);
        return own.sources[2];
    }

    const ggml_tensor * const node;
    const int                 lead, axis;
    const Pattern             seen;
    Fitter &                  fitter;
    int64_t                   repeats;  // of the pattern along its axis
    Division::Divided         own   = {};
    bool                      sound = true;
};

}  // namespace

std::optional<Division::Divided> apply_rule(const ggml_tensor * node, int lead, const Sight & seen, Fitter & fitter) {
    return Rule(node, lead, seen, fitter).apply();
}

}  // namespace stagemesh
