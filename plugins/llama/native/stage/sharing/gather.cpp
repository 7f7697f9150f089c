#include "gather.h"

#include "rounding.h"

#include <cstring>

namespace stagemesh {

Gather::Gather(Wires & wires, const Pattern & pattern, std::vector<int64_t> edges, ggml_tensor * whole, Form form) :
    wires(wires), parts(pattern.lengths()), edges(std::move(edges)), whole(whole), form(form) {}

size_t Gather::wire_bytes(int64_t elements, bool rounded) {
    return rounded ? elements / Rounded::SIZE * sizeof(Rounded) : elements * sizeof(float);
}

std::vector<Run> Gather::strands(int rank) const {
    std::vector<Run> runs;
    const int64_t    first = edges[rank], size = edges[rank + 1] - first;
    for (int64_t i = 0, count = std::min<int64_t>(form.strands, size); i < count; i++) {
        runs.push_back({ first + size * i / count, first + size * (i + 1) / count });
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
    const ggml_custom_op_t op = [](ggml_tensor *, int thread, int, void * self) {
        if (thread == 0) {
            static_cast<Gather *>(self)->receive_now();
        }
    };
    own.push_back(before);
    const ggml_tensor * made = ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, own.data(), own.size(), op, 1, this);
    whole->op                = made->op;
    memcpy(whole->op_params, made->op_params, sizeof whole->op_params);
    memcpy(whole->src, made->src, sizeof whole->src);
}

void Gather::send_now(const ggml_tensor * strand) {
    static thread_local std::vector<Rounded> rounded;
    const int64_t                            elements = ggml_nelements(strand);
    if (form.rounded) {
        rounded.resize(std::max<size_t>(rounded.size(), elements / Rounded::SIZE));
        round_runs(static_cast<const float *>(strand->data), rounded.data(), elements / Rounded::SIZE);
    }
    const char * bytes = static_cast<const char *>(form.rounded ? rounded.data() : strand->data);
    // Each node starts with the one after it, so that no link has all the senders at once.
    for (int step = 1; step < wires.count; step++) {
        if (const int peer = (wires.rank + step) % wires.count; peer == 0 || !form.to_leader) {
            wires.send(peer, { bytes, wire_bytes(elements, form.rounded) });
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
            const size_t           bytes = wire_bytes(ggml_nelements(whole) / edges.back() * runs[strand].size(), form.rounded);
            const std::string_view share = wires.receive(peer, bytes, bytes);
            if (share.empty()) {
                memset(whole->data, 0, ggml_nbytes(whole));  // so that the graph runs safely to its end
                return;
            }
            place(share.data(), runs[strand], form.rounded);
        }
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
