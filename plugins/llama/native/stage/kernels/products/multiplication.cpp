// The team stores the activations, then shares out tasks. A task is a band of panels times one pass
// of tokens. A thread prefetches what it will read next, so memory and arithmetic are busy together.
#include "multiplication.h"

#include "../kernels.h"
#include "schedule.h"
#include "supply.h"

namespace stagemesh::kernels {
namespace {

// Multiplied by one reading of the weights. Their sums stay in the first level of cache.
constexpr int pass_tokens = 128;
// A slice of the activations is this large at most, and stays in the second level for a whole band.
constexpr size_t slice_bytes = 192 << 10;
constexpr int widest_band = 4;
// Packed panels are prefetched this far ahead, and one block more: it covers the wait for memory, and
// fits the first level of cache.
constexpr size_t lead_bytes = 5 << 10;
// Weights that were not packed at load are packed this many bytes at a time.
constexpr size_t piece_bytes = 9 << 10;

// The work area has the stored activations, then every thread's own part.
struct Layout {
    Layout(const Product & product, const ggml_tensor * op) :
        runs(op->src[0]->ne[0] / product.run_size),
        token_bytes(runs * product.run_bytes),
        inputs_shared(ggml_nrows(op->src[1]) < ggml_nrows(op)) {
        const size_t tokens = std::min<int64_t>(pass_tokens, ggml_nrows(op));
        own = GGML_PAD(ggml_nrows(op->src[1]) * token_bytes, cache_line);
        piece = widest_band * tokens * panel_rows * sizeof(float);
        gathered = piece + piece_bytes;
        columns = gathered + GGML_PAD(inputs_shared ? tokens * token_bytes : 0, cache_line);
        own_bytes = GGML_PAD(columns + Columns::bytes(op), cache_line);
    }

    const int64_t runs;
    const size_t token_bytes;
    // Where several experts read a token, it is stored once, and a thread gathers the tokens of its pass.
    const bool inputs_shared;
    size_t own, own_bytes;
    size_t piece, gathered, columns;  // within a thread's part, which starts with its sums
};

class Multiplication {
  public:
    Multiplication(const Product & product, const char * packed, ggml_tensor * op, const ggml_cpu_team & team) :
        product(product), packed(packed), op(op), weights(op->src[0]), team(team), layout(product, op),
        stored(line_aligned(team.work)), own(stored + layout.own + team.ith * layout.own_bytes),
        list(op, pass_tokens, own + layout.columns) {
        int widest = 0;
        for (int pass = 0; pass < list.pass_count; pass++) {
            widest = std::max(widest, list.passes[pass].width);
        }
        if (widest * layout.token_bytes > 2 * slice_bytes) {
            band = std::clamp<int64_t>(list.pass_count * panels / (8 * team.nth), 1, widest_band);
        }
        bands = (panels + band - 1) / band;
    }

    void run() {
        if (supply) {
            supply->order(op, team);
            supply->sort(list);
        }
        Schedule schedule(list.pass_count * bands, team);
        int task = schedule.take();
        for (size_t at = 0; task != Schedule::done && at < lead * block_bytes; at += cache_line) {
            __builtin_prefetch(weights_of(task) + at);
        }
        if (!op->op_params[stored_already]) {
            store_activations();
        }
        team.barrier(team.pool);
        for (int next; task != Schedule::done; task = next) {
            next = schedule.take();
            multiply_band(list.passes[task / bands], task % bands * band, weights_of(next == Schedule::done ? task : next));
        }
    }

  private:
    void store_activations() const {
        const ggml_tensor * input = op->src[1];
        if (layout.inputs_shared) {
            for (int64_t row = team.ith, rows = ggml_nrows(input); row < rows; row += team.nth) {
                product.store((const float *) row_of(input, row), layout.runs, stored + row * layout.token_bytes,
                              product.run_bytes);
            }
            return;
        }
        const int64_t first = layout.runs * team.ith / team.nth, end = layout.runs * (team.ith + 1) / team.nth;
        for (const Pass * pass = list.passes; pass < list.passes + list.pass_count; pass++) {
            for (int t = 0; t < pass->width; t++) {
                const float * x = (const float *) row_of(input, list.columns[pass->first + t].input);
                char * to = stored + pass->first * layout.token_bytes + (first * pass->width + t) * product.run_bytes;
                product.store(x + first * product.run_size, end - first, to, pass->width * product.run_bytes);
            }
        }
    }

    const char * activations_of(const Pass & pass) {
        if (!layout.inputs_shared) {
            return stored + pass.first * layout.token_bytes;
        }
        if (pass.width == 1) {
            return stored + list.columns[pass.first].input * layout.token_bytes;
        }
        for (int t = 0; t < pass.width && gathered != &pass; t++) {
            product.copy(stored + list.columns[pass.first + t].input * layout.token_bytes, layout.runs,
                         own + layout.gathered + t * product.run_bytes, pass.width * product.run_bytes);
        }
        gathered = &pass;
        return own + layout.gathered;
    }

    const char * panel_of(const Pass & pass, int64_t panel) const {
        const int32_t matrix = std::max(pass.matrix, 0);
        if (supply) {
            return supply->matrix_of(weights, matrix) + panel * panel_rows * weights->nb[1];
        }
        return packed ? packed + (matrix * held_panels + panel) * blocks * block_bytes
                      : matrix_of(weights, matrix) + panel * panel_rows * weights->nb[1];
    }

    const char * weights_of(int task) const { return panel_of(list.passes[task / bands], task % bands * band); }

    float * output_of(const Pass & pass, int token) const {
        return (float *) op->data + list.columns[pass.first + token].output * op->ne[0];
    }

    int rows_of(int64_t panel) const { return std::min<int64_t>(panel_rows, weights->ne[1] - panel * panel_rows); }

    void multiply_band(const Pass & pass, int64_t first_panel, const char * next) {
        const int count = std::min<int64_t>(band, panels - first_panel), floats = pass.width * panel_rows;
        const size_t input_bytes = pass.width * layout.token_bytes / blocks;  // for one block
        const int64_t slice = band == 1 ? blocks : std::max<int64_t>(1, slice_bytes / input_bytes);
        const size_t advances = product.multiply_advances + (packed ? 0 : product.pack_advances);
        Lookahead ahead = { next, (block_bytes + advances - 1) / advances };
        const char * x = activations_of(pass);
        float * sums = (float *) own;
        for (int t = 0; t < pass.width; t++) {
            for (int row = 0; row < count * panel_rows; row += cache_line / sizeof(float)) {
                __builtin_prefetch(output_of(pass, t) + first_panel * panel_rows + row, 1, 2);
            }
        }
        std::fill_n(sums, count * floats, 0.0f);
        if (supply && pass.matrix >= 0) {
            supply->await(pass.matrix, team);
        }
        int64_t block = 0;
        if (packed && band == 1 && lead < blocks && pass.matrix >= 0) {  // only the panel's end prefetches the next
            Lookahead within = { panel_of(pass, first_panel) + lead * block_bytes, ahead.step };
            multiply_slice(pass, first_panel, 0, block = blocks - lead, x, input_bytes, sums, within);
        }
        for (; block < blocks && pass.matrix >= 0; block += slice) {
            for (int i = 0; i < count; i++) {
                multiply_slice(pass, first_panel + i, block, std::min(blocks, block + slice), x, input_bytes,
                               sums + i * floats, ahead);
            }
        }
        for (int t = 0; t < pass.width; t++) {
            float * output = output_of(pass, t);
            for (int64_t i = 0, panel = first_panel; i < count; i++, panel++) {
                if (rows_of(panel) == panel_rows) {  // a constant size needs no call
                    memcpy(output + panel * panel_rows, sums + i * floats + t * panel_rows, panel_rows * sizeof(float));
                } else {
                    std::copy_n(sums + i * floats + t * panel_rows, rows_of(panel), output + panel * panel_rows);
                }
            }
        }
    }

    void multiply_slice(const Pass & pass, int64_t panel, int64_t block, int64_t end, const char * x,
                        size_t input_bytes, float * sums, Lookahead & ahead) const {
        const char * first = panel_of(pass, panel);
        if (packed) {
            return product.multiply(first + block * block_bytes, end - block, x + block * input_bytes, pass.width,
                                    sums, ahead);
        }
        for (const int64_t most = piece_bytes / block_bytes; block < end; block += most) {
            const int64_t count = std::min(most, end - block);
            product.pack(first + block * product.block_bytes, weights->nb[1], rows_of(panel), count,
                         own + layout.piece, ahead);
            product.multiply(own + layout.piece, count, x + block * input_bytes, pass.width, sums, ahead);
        }
    }

    const Product & product;
    const char * const packed;
    const ggml_tensor *const op, *const weights;
    Supply * const supply = Supply::of(op);
    const ggml_cpu_team & team;
    const Layout layout;
    char *const stored, *const own;
    const Columns list;
    const int64_t panels = count_panels(weights), blocks = weights->ne[0] / product.block_size;
    const int64_t held_panels = count_panels(holder_of_panels(weights));
    const size_t block_bytes = panel_rows * product.block_bytes;
    const int64_t lead = std::min<int64_t>(blocks, 2 + lead_bytes / block_bytes);  // in blocks
    int band = 1, bands;
    const Pass * gathered = nullptr;
};

}  // namespace

size_t multiplication_work_size(const Product & product, const ggml_tensor * op, int threads) {
    const Layout layout(product, op);
    return cache_line + layout.own + threads * layout.own_bytes;
}

void multiply(const Product & product, const char * packed, ggml_tensor * op, const ggml_cpu_team & team) {
    Multiplication(product, packed, op, team).run();
}

}  // namespace stagemesh::kernels
