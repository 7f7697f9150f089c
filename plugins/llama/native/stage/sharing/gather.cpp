#include "gather.h"

#include "../kernels/kernels.h"
#include "rounding.h"

#include <cstring>

namespace stagemesh {

static constexpr size_t FETCHED_AT_ONCE = 256 << 10, MOST_FETCHED = 8 << 20;  // any last-level cache keeps that much

Gather::Gather(Wires & wires, const Pattern & pattern, std::vector<int64_t> edges, ggml_tensor * whole, Form form) :
    wires(wires), parts(pattern.lengths()), edges(std::move(edges)), whole(whole), form(form) {}

size_t Gather::wire_bytes(int64_t elements, bool rounded) {
    return rounded ? elements / Rounded::SIZE * sizeof(Rounded) : elements * sizeof(float);
}

std::vector<Run> Gather::strands(int rank) const {
    std::vector<Run> runs;
    const int64_t    first = edges[rank], size = edges[rank + 1] - first;
    // Each is shorter than the one before, since only the last crosses while nothing is computed.
    const auto edge = [&](int64_t left) { return first + size - size * left * (left + 1) / (form.strands * (form.strands + 1)); };
    for (int left = form.strands; left > 0; left--) {
        if (edge(left) < edge(left - 1)) {
            runs.push_back({ edge(left), edge(left - 1) });
        }
    }
    return runs;
}

ggml_tensor * Gather::send(ggml_context * context, ggml_tensor * strand) {
    const ggml_custom_op_t op = [](ggml_tensor * node, int thread, int, void * self) {
        if (thread == 0) {
            static_cast<Gather *>(self)->send_now(node->src[0]);
        }
    };
    return ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, &strand, 1, op, 1, this);
}

void Gather::receive(ggml_context * context, std::vector<ggml_tensor *> own, ggml_tensor * before) {
    const ggml_custom_op_t op = [](ggml_tensor *, int thread, int threads, void * self) {
        Gather & own = *static_cast<Gather *>(self);
        own.fetch_ahead(thread, threads);
        if (thread > 0) {
            return;
        }
        const double before = own.wires.waited;
        own.receive_now();
        if (!own.next.empty()) {
            own.wires.learn_wait(own.wires.waited - before);
        }
    };
    own.push_back(before);
    const ggml_tensor * made = ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, own.data(), own.size(), op, 1, this);
    whole->op                = made->op;
    memcpy(whole->op_params, made->op_params, sizeof whole->op_params);
    memcpy(whole->src, made->src, sizeof whole->src);
}

// How many of so many logits are sent. 0 for all.
int64_t Gather::best_of(int64_t length) const {
    return form.candidates && parts[0] == whole->ne[0] && 2 * *form.candidates < length ? *form.candidates : 0;
}

void Gather::send_now(const ggml_tensor * strand) {
    static thread_local std::vector<char> packed;
    const float *                         floats = static_cast<const float *>(strand->data);
    const int64_t                         best = best_of(strand->ne[0]), rows = ggml_nrows(strand);
    const size_t bytes = best ? rows * best * sizeof(Best) : wire_bytes(ggml_nelements(strand), form.rounded);
    if (best || form.rounded) {
        packed.resize(std::max(packed.size(), bytes));
    }
    for (int64_t row = 0; best && row < rows; row++) {
        find_best(floats + row * strand->ne[0], strand->ne[0], reinterpret_cast<Best *>(packed.data()) + row * best, best);
    }
    if (form.rounded) {
        round_runs(floats, reinterpret_cast<Rounded *>(packed.data()), bytes / sizeof(Rounded));
    }
    // Each node starts with the one after it, so that no link has all the senders at once.
    for (int step = 1; step < wires.count; step++) {
        if (const int peer = (wires.rank + step) % wires.count; peer == 0 || !form.candidates) {
            wires.send(peer, { best || form.rounded ? packed.data() : static_cast<const char *>(strand->data), bytes });
        }
    }
}

void Gather::fetch_ahead(int thread, int threads) const {
    const double until = seconds_now() + wires.usual_wait;
    size_t       left  = MOST_FETCHED / threads;
    for (const ggml_tensor * product : next) {
        for (size_t from = 0, read = 1; read > 0; from += read, left -= std::min(left, read)) {
            if (left == 0 || seconds_now() > until) {
                return;
            }
            read = kernels::prefetch(product, thread, threads, from, FETCHED_AT_ONCE);
        }
    }
}

void Gather::receive_now() {
    ggml_tensor * const * own = whole->src;
    for (const Run run : strands(wires.rank)) {
        place(static_cast<const char *>((*own++)->data), run, false);
    }
    for (size_t strand = 0; strand < size_t(form.strands); strand++) {
        for (int step = wires.count - 1; step > 0; step--) {
            const int  peer = (wires.rank + step) % wires.count;
            const auto runs = strands(peer);
            if (strand >= runs.size()) {
                continue;
            }
            const int64_t          elements = ggml_nelements(whole) / edges.back() * runs[strand].size(), rows = ggml_nrows(whole);
            const int64_t          best  = best_of(elements / rows);
            const size_t           bytes = best ? rows * best * sizeof(Best) : wire_bytes(elements, form.rounded);
            const std::string_view share = wires.receive(peer, bytes, bytes);
            if (share.empty()) {
                memset(whole->data, 0, ggml_nbytes(whole));  // so that the graph runs safely to its end
                return;
            }
            best ? place_best(reinterpret_cast<const Best *>(share.data()), runs[strand]) : place(share.data(), runs[strand], form.rounded);
        }
    }
}

void Gather::place_best(const Best * best, Run run) {
    const int64_t unit = whole->ne[0] / edges.back(), length = unit * run.size(), count = best_of(length);
    for (int64_t row = 0; row < ggml_nrows(whole); row++) {
        spread_best(best + row * count, count, static_cast<float *>(whole->data) + row * whole->ne[0] + unit * run.first, length);
    }
}

void Gather::place(const char * share, Run run, bool rounded) {
    float *to = static_cast<float *>(whole->data), *const end = to + ggml_nelements(whole);
    while (to < end) {
        for (const int64_t part : parts) {
            const int64_t unit = part / edges.back(), count = unit * run.size();
            if (rounded) {
                restore_runs(reinterpret_cast<const Rounded *>(share), to + unit * run.first, count / Rounded::SIZE);
            } else {
                memcpy(to + unit * run.first, share, count * sizeof(float));
            }
            share += wire_bytes(count, rounded);
            to += part;
        }
    }
}

}  // namespace stagemesh
