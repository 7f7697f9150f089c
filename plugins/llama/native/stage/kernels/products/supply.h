// Experts that are not all in memory. Each has a place only from when a product asks for it.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "columns.h"
#include "ggml-cpu-kernels.h"

namespace stagemesh::kernels {

class Supply {
  public:
    virtual ~Supply() = default;

    // Every thread of a product calls it first. Each matrix that the op is routed to then has its place.
    virtual void order(const ggml_tensor * op, const ggml_cpu_team & team) = 0;

    // Returns once that place holds the matrix, or never will. The graph is then abandoned.
    virtual void await(int32_t matrix, const ggml_cpu_team & team) = 0;

    // A weight has no parameters of its own, so they hold its supply.
    void serve(ggml_tensor * weights) {
        Supply * self = this;
        memcpy(weights->op_params, &self, sizeof self);
    }

    // NULL if the op's weights are in memory.
    static Supply * of(const ggml_tensor * op) {
        const ggml_tensor * whole = op->src[0]->view_src ? op->src[0]->view_src : op->src[0];
        Supply * supply = nullptr;
        if (op->op == GGML_OP_MUL_MAT_ID && whole->op == GGML_OP_NONE) {
            memcpy(&supply, whole->op_params, sizeof supply);
        }
        return supply;
    }

    // `weights` may be some rows of each matrix.
    const char * matrix_of(const ggml_tensor * weights, int32_t matrix) const { return places[matrix] + weights->view_offs; }

    // Those at hand go first, and the others in the order in which they will come.
    void sort(const Columns & list) const {
        const auto key = [&](const Pass & pass) { return std::pair(pass.matrix >= 0 && late[pass.matrix], pass.first); };
        std::sort(list.passes, list.passes + list.pass_count, [&](const Pass & a, const Pass & b) { return key(a) < key(b); });
    }

  protected:
    std::vector<const char *> places;
    std::vector<char> late;  // when the op was ordered
};

}  // namespace stagemesh::kernels
