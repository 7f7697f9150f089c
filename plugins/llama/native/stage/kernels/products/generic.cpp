#include "generic.h"

#include "../target.h"
#include "columns.h"
#include "schedule.h"
#include "supply.h"

namespace stagemesh::kernels {

// A task's weights and activations, which stay in cache.
constexpr int task_rows = 16, task_tokens = 32;

static ggml_type input_type(const ggml_tensor * op) {
    return cpu_traits(op->src[0]->type)->vec_dot_type;
}

static size_t input_bytes(const ggml_tensor * op) {
    return GGML_PAD(ggml_row_size(input_type(op), op->src[1]->ne[0]), cache_line);
}

static size_t list_bytes(const ggml_tensor * op) {
    return GGML_PAD(Columns::bytes(op), cache_line);
}

// The work area has every thread's own list of columns, then the activations.
static size_t work_size(const ggml_tensor * op, int threads) {
    return cache_line + threads * list_bytes(op) + ggml_nrows(op->src[1]) * input_bytes(op);
}

static void compute(ggml_tensor * op, const ggml_cpu_team & team) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const Columns list(op, task_tokens, line_aligned(team.work) + team.ith * list_bytes(op));
    Supply * const supply = Supply::of(op);
    if (supply) {
        supply->order(op, team);
        supply->sort(list);
    }
    char * x = line_aligned(team.work) + team.nth * list_bytes(op);
    const size_t stride = input_bytes(op);
    for (int64_t row = team.ith; row < ggml_nrows(input); row += team.nth) {
        cpu_traits(input_type(op))->from_float((const float *) row_of(input, row), x + row * stride, input->ne[0]);
    }
    const int64_t rows = op->ne[0], bands = (rows + task_rows - 1) / task_rows;
    const ggml_vec_dot_t dot = cpu_traits(weights->type)->vec_dot;
    Schedule schedule(list.pass_count * bands, team);
    team.barrier(team.pool);
    for (int task; (task = schedule.take()) != Schedule::done;) {
        const Pass & pass = list.passes[task / bands];
        const int64_t first = task % bands * task_rows, end = std::min(rows, first + task_rows);
        const char * matrix = matrix_of(weights, std::max(pass.matrix, 0));
        if (supply && pass.matrix >= 0) {
            supply->await(pass.matrix, team);
            matrix = supply->matrix_of(weights, pass.matrix);
        }
        for (const Column * column = list.columns + pass.first; column < list.columns + pass.first + pass.width; column++) {
            float * output = (float *) op->data + column->output * rows;
            std::fill(output + first, output + end, 0.0f);
            for (int64_t row = first; row < end && pass.matrix >= 0; row++) {
                dot(input->ne[0], output + row, 0, matrix + row * weights->nb[1], 0, x + column->input * stride, 0, 1);
            }
        }
    }
}

const Kernel generic_product = { work_size, compute };

}  // namespace stagemesh::kernels
