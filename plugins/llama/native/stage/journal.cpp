#include "journal.h"

#include "caches.h"
#include "ggml-alloc.h"
#include "ggml-impl.h"
#include "lazy_ram.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-memory-recurrent.h"
#include "support.h"

#include <algorithm>
#include <utility>

namespace stagemesh {

static constexpr int REPLAY_NODES = 32;  // for each recurrence

static ggml_context_ptr tensor_context(size_t tensors, size_t more = 0) {
    return ggml_context_ptr(ggml_init({ tensors * ggml_tensor_overhead() + more, nullptr, true }));
}

static int32_t row_of(llama_seq_id slot, llama_pos position) {
    return slot * Journal::ROWS + position % Journal::ROWS;
}

// The row of the logs for each token of a micro-batch. It owns the nodes that write them.
class Journal::Places : public llm_graph_input_i {
  public:
    Places(const Journal & journal, const llm_graph_params & params, size_t recurrences) :
        journal(journal), logging(journal.logs(params.ubatch)), context(tensor_context(NODES * recurrences + 2)) {
        // A graph that logs nothing has the same nodes, though empty, so that one allocation fits both.
        all = ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, std::max(params.cparams.n_ubatch, params.ubatch.n_tokens));
        ggml_set_input(all);
        used = ggml_view_1d(context.get(), all, logging ? params.ubatch.n_tokens : 0, 0);
    }

    ggml_tensor * write(ggml_tensor * log, ggml_tensor * op, const Recurrence::Input & input) {
        ggml_tensor * rows = Recurrence::rows(context.get(), op, input);
        rows               = ggml_view_2d(context.get(), rows, rows->ne[0], used->ne[0], rows->nb[1], 0);
        return ggml_set_rows(context.get(), log, rows, used);
    }

    void set_input(const llama_ubatch * ubatch) override {
        std::vector<int32_t> rows(used->ne[0]);
        for (size_t i = 0; i < rows.size(); i++) {
            rows[i] = row_of(ubatch->seq_id[i][0], ubatch->pos[i]);
        }
        ggml_backend_tensor_set(all, rows.data(), 0, rows.size() * sizeof(int32_t));
    }

    bool can_reuse(const llm_graph_params & params) override { return logging == journal.logs(params.ubatch); }

  private:
    const Journal &        journal;
    const bool             logging;
    const ggml_context_ptr context;
    ggml_tensor *          all, *used;
};

bool Journal::logs(const llama_ubatch & ubatch) const {
    return std::any_of(ubatch.seq_id_unq, ubatch.seq_id_unq + ubatch.n_seqs_unq,
                       [&](llama_seq_id slot) { return since.at(slot) != NONE; }) &&
           ubatch.n_seq_tokens <= ROWS;
}

const Journal::Entry & Journal::entry_for(const Recurrence & recurrence) {
    const auto [it, fresh] = entries.try_emplace({ recurrence.cache, recurrence.offset });
    Entry & entry          = it->second;
    if (fresh) {
        entry.recurrence = recurrence;
        entry.context    = tensor_context(1 + recurrence.inputs.size());
        entry.older      = ggml_new_tensor_2d(entry.context.get(), GGML_TYPE_F32, recurrence.state_floats(), since.size());
        for (const Recurrence::Input & input : recurrence.inputs) {
            entry.logs.push_back(
                ggml_new_tensor_2d(entry.context.get(), GGML_TYPE_F32, input.shape[0] * input.shape[1], ROWS * since.size()));
        }
        ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(recurrence.cache->buffer);
        type = type == ggml_backend_cpu_buffer_type() ? ggml_backend_dev_buffer_type(lazy_ram()) : type;
        entry.buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(entry.context.get(), type));
        if (!entry.buffer) {
            throw std::runtime_error("there is no memory left to log recurrent state in");
        }
    }
    return entry;
}

void Journal::edit_graph(llm_graph_result & result, const llm_graph_params & params) {
    ggml_cgraph *     graph = result.get_gf();
    const Recurrences recurrences(graph);
    if (recurrences.found.empty()) {
        return;
    }
    auto                             places = std::make_unique<Places>(*this, params, recurrences.found.size());
    std::vector<ggml_tensor *>       nodes(graph->leafs, graph->leafs + graph->n_leafs);
    nodes.insert(nodes.end(), graph->nodes, graph->nodes + graph->n_nodes);
    std::multimap<const ggml_tensor *, const Recurrence *> by_op;
    for (size_t i = 0; i < recurrences.ops.size(); i++) {
        by_op.emplace(recurrences.ops[i], &recurrences.found[i]);
    }
    // Each input is logged just before its op, so that it lives no longer than it did.
    ggml_graph_clear(graph);
    for (ggml_tensor * node : nodes) {
        for (auto [it, end] = by_op.equal_range(node); it != end; ++it) {
            const Entry & entry = entry_for(*it->second);
            for (size_t i = 0; i < entry.logs.size(); i++) {
                ggml_build_forward_expand(graph, places->write(entry.logs[i], node, entry.recurrence.inputs[i]));
            }
        }
        ggml_build_forward_order(graph, node);
    }
    result.add_input(std::move(places));
}

void Journal::expect(llama_context * context, llama_seq_id slot, llama_pos position, int size, bool outputs) {
    const llama_pos end = position + size;
    if (!outputs || size > REWIND + 1) {
        forget(slot);
    } else if (since.at(slot) == NONE || end - REWIND >= position) {
        run(context, Step::keep, slot, position);
    } else if (end - since[slot] > ROWS) {
        run(context, Step::catch_up, slot, end - REWIND);
    }
}

bool Journal::rewind(llama_context * context, llama_seq_id slot, llama_pos position) {
    if (since.at(slot) == NONE || position < since[slot]) {
        return false;
    }
    run(context, Step::go_back, slot, position);
    llama_memory_recurrent & memory           = *Caches(context).recurrent;
    memory.cells[memory.cells[slot].tail].pos = position - 1;
    return true;
}

Journal::Replay Journal::prepare(llama_context * context, Step step, llama_seq_id slot, int cell, size_t rows) {
    const size_t     size  = REPLAY_NODES * entries.size() + 2;
    ggml_context_ptr owner = tensor_context(size, ggml_graph_overhead_custom(size, false));
    ggml_context *   c     = owner.get();
    ggml_cgraph *    graph = ggml_new_graph_custom(c, size, false);
    ggml_tensor *ids = ggml_new_tensor_1d(c, GGML_TYPE_I32, rows), *zero = ggml_new_tensor_1d(c, GGML_TYPE_I32, 1);
    ggml_set_input(ids);
    ggml_set_input(zero);
    for (const auto & [key, entry] : entries) {
        const Recurrence & own = entry.recurrence;
        ggml_tensor * older    = ggml_view_1d(c, entry.older, own.state_floats(), slot * entry.older->nb[1]);
        ggml_tensor * current  = ggml_view_1d(c, own.cache, own.state_floats(), cell * own.cache->nb[1] + own.offset);
        if (step == Step::keep || rows > 0) {
            older = ggml_cpy(c, step == Step::keep ? current : own.advance(c, older, entry.logs, ids, zero), older);
        }
        ggml_build_forward_expand(graph, step == Step::go_back ? ggml_cpy(c, older, current) : older);
    }

    if (!scheduler) {
        std::vector<ggml_backend_t> backends;
        for (int i = 0; i < ggml_backend_sched_get_n_backends(context->get_sched()); i++) {
            backends.push_back(ggml_backend_sched_get_backend(context->get_sched(), i));
        }
        scheduler.reset(ggml_backend_sched_new(backends.data(), nullptr, backends.size(), 2 * size, false, false));
    }
    ggml_backend_sched_reset(scheduler.get());
    if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) {
        throw std::runtime_error("there is no memory left to take recurrent state back in");
    }
    return { std::move(owner), graph, ids, zero };
}

void Journal::reserve(llama_context * context) {
    if (!entries.empty()) {
        prepare(context, Step::go_back, 0, 0, ROWS);
    }
}

// Makes the older state that of `position`. To `keep`, it is copied from the cache, and to `go_back`, into it.
void Journal::run(llama_context * context, Step step, llama_seq_id slot, llama_pos position) {
    const llama_pos from = std::exchange(since[slot], position);
    if (entries.empty()) {
        return;
    }
    llama_synchronize(context);
    if (position == 0) {
        for (const auto & [key, entry] : entries) {
            ggml_backend_tensor_memset(entry.older, 0, slot * entry.older->nb[1], entry.older->nb[1]);
        }
        return;
    }
    const auto & cells = Caches(context).recurrent->cells;
    const auto & cell  = cells.at(cells[slot].tail);
    if (step == Step::go_back && cell.seq_id.size() > 1) {
        throw std::runtime_error("a state that slots share cannot be taken back");
    }

    std::vector<int32_t> rows;
    for (llama_pos at = from; step != Step::keep && at < position; at++) {
        rows.push_back(row_of(slot, at));
    }
    const auto [owner, graph, ids, zero] = prepare(context, step, slot, cell.src, rows.size());
    if (ids->buffer) {
        ggml_backend_tensor_set(ids, rows.data(), 0, ggml_nbytes(ids));
    }
    if (const int32_t first = 0; zero->buffer) {
        ggml_backend_tensor_set(zero, &first, 0, sizeof first);
    }
    if (ggml_backend_sched_graph_compute(scheduler.get(), graph) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error(with_logged_errors("recurrent state could not be taken back"));
    }
}

void Journal::add_bytes(std::map<std::string, size_t> & by_memory) const {
    for (const auto & [key, entry] : entries) {
        by_memory[ggml_backend_buffer_name(entry.buffer.get())] += ggml_backend_buffer_get_size(entry.buffer.get());
    }
}

}  // namespace stagemesh
