#include "weights.h"

#include "ggml-backend-impl.h"
#include "kernels/kernels.h"
#include "llama-mmap.h"
#include "llama-model.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <system_error>
#include <utility>

extern "C" {
#include "include/model.h"
}

static std::atomic<size_t> bytes_read;

size_t sm_weights_read() {
    return bytes_read;
}

namespace stagemesh {

static const size_t PAGE = sysconf(_SC_PAGESIZE);

static void advise(const ggml_tensor * tensor, const char * data, int advice) {
    const size_t lead = (uintptr_t) data % PAGE;
    posix_madvise(const_cast<char *>(data) - lead, lead + ggml_nbytes(tensor), advice);
}

// Advice alone reads ahead only so far, and a frame reads only the experts that it is routed to.
static void read_in(const ggml_tensor * tensor, const char * data) {
    advise(tensor, data, POSIX_MADV_SEQUENTIAL);
    for (size_t at = 0, length = ggml_nbytes(tensor); at < length; at += PAGE) {
        [[maybe_unused]] const char first = static_cast<const volatile char *>(data)[at];
        bytes_read.fetch_add(std::min(PAGE, length - at), std::memory_order_relaxed);
    }
    advise(tensor, data, POSIX_MADV_NORMAL);
}

// The pages stay in the system's cache, as the first to go when memory runs short.
static void let_go(char * data, size_t bytes) {
    const size_t lead = (uintptr_t) data % PAGE;
#ifdef MADV_COLD
    madvise(data - lead, lead + bytes, MADV_COLD);
#endif
    madvise(data - lead, lead + bytes, MADV_DONTNEED);
    bytes_read += bytes;
}

static std::shared_ptr<char> mapped(const ggml_tensor * tensor, const json & extent) {
    const std::string path   = extent[0];
    const size_t      offset = extent[1];
    const llama_file  file(path.c_str(), "rb");
    if (offset + ggml_nbytes(tensor) > file.size()) {
        throw std::runtime_error(path + " ends before " + tensor->name + " does");
    }
    const size_t lead   = offset % PAGE;
    const size_t length = lead + ggml_nbytes(tensor);
    void *       base   = mmap(nullptr, length, PROT_READ, MAP_SHARED, file.file_id(), offset - lead);
    if (base == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), "cannot map " + std::string(tensor->name) + " from " + path);
    }
    return { static_cast<char *>(base) + lead, [=](char *) { munmap(base, length); } };
}

// Whether weights in this kind of memory can stay in their file: RAM's, and Metal's, which is RAM.
static bool maps(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    if (!device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        return type == ggml_backend_cpu_buffer_type();
    }
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    return props.caps.buffer_from_host_ptr && type == ggml_backend_dev_buffer_type(device);
}

void Weights::load(llama_model & model, const json & extents, bool with_output) {
    ggml_backend_buffer_type_t ram = ggml_backend_cpu_buffer_type();

    std::map<ggml_backend_buffer_type_t, std::vector<ggml_tensor *>> to_copy;
    for (auto & [name, tensor] : model.tensors_by_name) {
        const bool tied_copy = tensor == model.output && tensor != model.tok_embd;
        if (!extents.contains(name) || (tied_copy && !with_output)) {
            continue;
        }
        ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(tensor->buffer);
        tensor->buffer                  = nullptr;
        if (!maps(type) || extents[name][1].get<size_t>() % ggml_backend_buft_get_alignment(type) != 0) {
            to_copy[type].push_back(tensor);
            continue;
        }
        char * data = mappings.emplace_back(mapped(tensor, extents[name])).get();
        const size_t size = ggml_nbytes(tensor);
        if (!buffers.emplace_back(type == ram ? ggml_backend_cpu_buffer_from_ptr(data, size)
                                              : ggml_backend_dev_buffer_from_host_ptr(ggml_backend_buft_get_device(type), data, size, size))) {
            throw std::runtime_error(name + " cannot be mapped into " + ggml_backend_buft_name(type));
        }
        ggml_backend_tensor_alloc(buffers.back().get(), tensor, data);
        if (extents[name][2]) {
            unread.push_back(tensor);
        } else {
            all_fit = false;
        }
    }

    for (auto & [type, tensors] : to_copy) {
        if (!buffers.emplace_back(ggml_backend_buft_alloc_buffer_n(type, tensors.data(), tensors.size()))) {
            throw std::runtime_error(std::string("the weights do not fit in ") + ggml_backend_buft_name(type));
        }
        for (ggml_tensor * tensor : tensors) {
            const auto data = mapped(tensor, extents[tensor->name]);
            read_in(tensor, data.get());
            ggml_backend_tensor_set(tensor, data.get(), 0, ggml_nbytes(tensor));
        }
    }
    for (auto & buffer : buffers) {
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
}

void Weights::note(ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph) && !unread.empty(); i++) {
        if (const ggml_tensor * node = ggml_graph_node(graph, i); kernels::reads_panels(node)) {
            multiplied.insert(node->src[0]);
        }
    }
}

void Weights::read(bool pack, int threads) {
    std::vector<ggml_tensor *> to_pack;
    for (ggml_tensor * tensor : std::exchange(unread, {})) {
        if (pack && all_fit && multiplied.count(tensor)) {
            to_pack.push_back(tensor);
        } else {
            read_in(tensor, (char *) tensor->data);
        }
    }
    for (const ggml_tensor * tensor : to_pack) {
        advise(tensor, (char *) tensor->data, POSIX_MADV_SEQUENTIAL);
    }
    try {
        panels = kernels::Panels(to_pack, threads, let_go);
    } catch (const std::system_error & error) {
        throw std::system_error(error.code(), "the caches leave no room for a packed copy of the weights");
    }
    for (const ggml_tensor * tensor : to_pack) {
        advise(tensor, (char *) tensor->data, POSIX_MADV_RANDOM);  // as an embedding's rows are
    }
}

static ggml_backend_buffer_t allocate_nowhere(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_i buffer = {};
    buffer.get_base              = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(4096); };
    buffer.memset_tensor         = [](ggml_backend_buffer_t, ggml_tensor *, uint8_t, size_t, size_t) {};
    buffer.set_tensor            = [](ggml_backend_buffer_t, ggml_tensor *, const void *, size_t, size_t) {};
    buffer.get_tensor            = [](ggml_backend_buffer_t, const ggml_tensor *, void *, size_t, size_t) {};
    buffer.clear                 = [](ggml_backend_buffer_t, uint8_t) {};
    return ggml_backend_buffer_init(type, buffer, nullptr, size);
}

ggml_backend_dev_t nowhere() {
    static ggml_backend_buffer_type type   = {};
    static ggml_backend_device      device = [] {
        type.iface.get_name      = [](ggml_backend_buffer_type_t) { return "nowhere"; };
        type.iface.alloc_buffer  = allocate_nowhere;
        type.iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 32; };

        ggml_backend_device made   = {};
        made.iface.get_name        = [](ggml_backend_dev_t) { return "nowhere"; };
        made.iface.get_buffer_type = [](ggml_backend_dev_t) { return &type; };
        return made;
    }();
    return &device;
}

}  // namespace stagemesh
