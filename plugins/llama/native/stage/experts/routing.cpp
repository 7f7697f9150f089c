#include "routing.h"

#include "../kernels/ops.h"
#include "ggml-backend.h"

#include <algorithm>
#include <numeric>

namespace stagemesh {

std::vector<int32_t> last_tokens(const ggml_tensor * product) {
    const ggml_tensor *  ids = product->src[2];
    std::vector<int32_t> last(product->src[0]->ne[2]);
    for (int32_t token = 0; token < ids->ne[1]; token++) {
        for (int i = 0; i < ids->ne[0]; i++) {
            const int32_t expert = *(const int32_t *) ((const char *) ids->data + i * ids->nb[0] + token * ids->nb[1]);
            if (expert >= 0 && size_t(expert) < last.size()) {
                last[expert] = token + 1;
            }
        }
    }
    return last;
}

const ggml_tensor * router_of(const ggml_tensor * product) {
    const ggml_tensor * step = product->src[2];
    while (step && step->op != GGML_OP_MUL_MAT) {
        step = step->src[0];
    }
    const ggml_tensor * router = step ? step->src[0] : nullptr;
    const bool          fits   = router && router->op == GGML_OP_NONE && ggml_nrows(router) == product->src[0]->ne[2];
    return fits && router->data && ggml_backend_buffer_is_host(router->buffer) ? router : nullptr;
}

std::vector<int32_t> Guesser::guess(const ggml_tensor * router, const ggml_tensor * product, const ggml_cpu_team & team) {
    ggml_tensor * const input   = product->src[1];
    const int64_t       experts = router->ne[1], tokens = input->ne[2], chosen = product->src[2]->ne[0];

    ggml_tensor op = {};
    op.type        = GGML_TYPE_F32;
    op.op          = GGML_OP_MUL_MAT;
    op.src[0]      = const_cast<ggml_tensor *>(router);
    op.src[1]      = input;
    op.ne[0] = experts, op.ne[1] = 1, op.ne[2] = tokens, op.ne[3] = 1;
    op.nb[0] = sizeof(float), op.nb[1] = op.nb[2] = experts * sizeof(float), op.nb[3] = tokens * op.nb[2];
    const kernels::Kernel * kernel = kernels::product_kernel(&op);
    if (!kernel || router->ne[0] != input->ne[0] || input->ne[1] != 1) {
        return {};
    }
    if (team.ith == 0) {
        scores.resize(experts * tokens);
        work.resize(std::max(work.size(), kernel->work_size(&op, team.nth)));
    }
    team.barrier(team.pool);
    ggml_cpu_team apart = team;  // the team's work area may hold the product's activations
    apart.work          = work.data();
    op.data             = scores.data();
    kernel->compute(&op, apart);
    team.barrier(team.pool);
    if (team.ith != 0) {
        return {};
    }

    std::vector<int64_t> votes(experts);
    std::vector<int32_t> order(experts);
    std::replace_if(scores.begin(), scores.end(), [](float score) { return score != score; }, 0.0f);
    for (const float * row = scores.data(); row < scores.data() + scores.size(); row += experts) {
        std::iota(order.begin(), order.end(), 0);
        std::partial_sort(order.begin(), order.begin() + chosen, order.end(), [&](int a, int b) { return row[a] > row[b]; });
        for (int64_t rank = 0; rank < chosen; rank++) {
            votes[order[rank]] += chosen - rank;
        }
    }
    std::sort(order.begin(), order.end(), [&](int a, int b) { return votes[a] > votes[b]; });
    order.resize(experts - std::count(votes.begin(), votes.end(), 0));
    return order;
}

}  // namespace stagemesh
