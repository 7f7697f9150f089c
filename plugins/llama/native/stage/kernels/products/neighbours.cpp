// What a product can be spared by the ops before it.
#include <vector>

#include "../kernels.h"
#include "../ops.h"
#include "multiplication.h"

namespace stagemesh::kernels {

static const Product * product_for(const ggml_tensor * op) {
    const bool multiplies = op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID;
    return multiplies && computes(op) ? product_of(op->src[0]) : nullptr;
}

static bool leaves_work_area(const ggml_tensor * op) {
    const bool simple = op->op == GGML_OP_ADD || op->op == GGML_OP_ADD_ID || op->op == GGML_OP_MUL || op->op == GGML_OP_GLU ||
                        op->op == GGML_OP_UNARY || op->op == GGML_OP_SCALE || op->op == GGML_OP_CUSTOM;
    return simple && op->type == GGML_TYPE_F32 && !op->view_src && (!computes(op) || kernel_for(op)->work_size(op, 1) == 0);
}

void reuse_activations(ggml_cgraph * graph) {
    const ggml_tensor * last = nullptr;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor * op = ggml_graph_node(graph, i);
        const bool idle = op->op == GGML_OP_VIEW || op->op == GGML_OP_RESHAPE || !(op->flags & GGML_TENSOR_FLAG_COMPUTE);
        if (idle || ggml_is_empty(op) || leaves_work_area(op)) {
            continue;
        }
        const Product * product = product_for(op);
        if (product && last) {
            op->op_params[stored_already] = op->src[1] == last->src[1] && op->src[2] == last->src[2] &&
                                            count_matrices(op->src[0]) == count_matrices(last->src[0]) &&
                                            product->store == product_for(last)->store;
        }
        last = product ? op : nullptr;
    }
}

size_t prefetch(const ggml_tensor * op, int thread, int threads, size_t from, size_t bytes) {
    const ggml_tensor *weights = op->src[0], *holder = holder_of_panels(weights), *ids = op->src[2];
    if (!holder->extra || !product_for(op)) {
        return 0;
    }
    // Experts are read in the order of their numbers.
    std::vector<int32_t> matrices(ids ? ids->ne[0] : 1);
    if (ids) {
        std::partial_sort_copy((const int32_t *) ids->data, (const int32_t *) ids->data + ids->ne[0], matrices.begin(), matrices.end());
    }
    const size_t each = count_panels(weights) * panel_bytes(weights), all = each * matrices.size();
    const size_t own = threads == 1 ? all : all / (3 * threads);  // its first stretch: see `Schedule`
    const size_t end = std::min(own, from + bytes);
    for (size_t at = thread * own + from, stop = thread * own + end; at < stop;) {
        const char * matrix = (const char *) holder->extra + (holder == weights ? 0 : weights->view_offs) +
                              std::max(matrices[at / each], 0) * count_panels(holder) * panel_bytes(weights);
        const size_t length = std::min(stop - at, each - at % each);
        for (const char *line = matrix + at % each, *last = line + length; line < last; line += cache_line) {
            [[maybe_unused]] const char byte = *(const volatile char *) line;
        }
        at += length;
    }
    return end > from ? end - from : 0;
}

}  // namespace stagemesh::kernels
