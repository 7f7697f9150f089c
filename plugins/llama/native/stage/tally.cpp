#include "tally.h"

#include "graphs.h"
#include "lazy_ram.h"
#include "llama-memory.h"

#include <algorithm>

namespace stagemesh {

static Tally * current;

// A GPU takes over ops on weights in RAM from 32 tokens, so up to there the CPU needs room for them.
static constexpr uint32_t WIDEST_IN_RAM = 31;

Tally::Tally(const json & gpus) {
    current = this;
    count(ggml_backend_dev_buffer_type(lazy_ram()), "");
    count(ggml_backend_cpu_buffer_type(), "");
    for (const std::string name : gpus) {
        ggml_backend_dev_t device = ggml_backend_dev_by_name(name.c_str());
        count(ggml_backend_dev_buffer_type(device), name);
        count(ggml_backend_dev_host_buffer_type(device), "");
    }
}

Tally::~Tally() {
    for (const auto & [type, replaced] : types) {
        type->iface = replaced.calls;
    }
}

void Tally::count(ggml_backend_buffer_type_t type, const std::string & memory) {
    if (type && types.emplace(type, Replaced{ type->iface, &uses[memory] }).second) {
        type->iface.alloc_buffer   = pretend;
        type->iface.alloc_buffer_n = nullptr;
    }
}

ggml_backend_buffer_t Tally::pretend(ggml_backend_buffer_type_t type, size_t size) {
    Use & use = *current->types.at(type).use;
    use.peak  = std::max(use.peak, use.now += size);

    ggml_backend_buffer_i calls = {};
    calls.free_buffer           = [](ggml_backend_buffer_t own) { static_cast<Use *>(own->context)->now -= own->size; };
    calls.get_base              = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(4096); };
    calls.set_tensor            = [](ggml_backend_buffer_t, ggml_tensor *, const void *, size_t, size_t) {};
    calls.clear                 = [](ggml_backend_buffer_t, uint8_t) {};
    const bool lazy             = type == ggml_backend_dev_buffer_type(lazy_ram());
    return ggml_backend_buffer_init(lazy ? ggml_backend_cpu_buffer_type() : type, calls, &use, size);
}

json Tally::peaks() const {
    json all = json::object();
    for (const auto & [memory, use] : uses) {
        all[memory] = use.peak;
    }
    return all;
}

void reserve_every_frame(llama_context & context) {
    context.sched_reserve();  // the widest
    const uint32_t slots = context.n_seq_max();
    for (const uint32_t most : { WIDEST_IN_RAM, uint32_t(Graphs::WIDEST) }) {
        if (const uint32_t tokens = std::min(most, context.n_ubatch()) / slots * slots; tokens > 0) {
            context.graph_reserve(tokens, slots, tokens, context.get_memory() ? context.get_memory()->init_full().get() : nullptr);
        }
    }
}

}  // namespace stagemesh
