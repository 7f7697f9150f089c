#include "weights.h"

#include "experts/experts.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "kernels/kernels.h"
#include "levels.h"
#include "llama-mmap.h"
#include "llama-model.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <system_error>
#include <tuple>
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

// A file's pages stay in the system's cache, as the first to go when memory runs short.
static void let_go(char * data, size_t bytes) {
    const uintptr_t first = GGML_PAD((uintptr_t) data, PAGE), end = ((uintptr_t) data + bytes) / PAGE * PAGE;
    if (first < end) {
#ifdef MADV_COLD
        madvise((void *) first, end - first, MADV_COLD);
#endif
        madvise((void *) first, end - first, MADV_DONTNEED);
    }
    bytes_read += bytes;
}

static void check_length(const llama_file & file, const ggml_tensor * tensor, const Weights::Source & source) {
    if (source.runs.back().first + source.runs.back().second > file.size()) {
        throw std::runtime_error(source.path + " ends before " + tensor->name + " does");
    }
}

static std::shared_ptr<char> map_or_throw(size_t lead, size_t bytes, int file, size_t offset, const std::string & what) {
    const size_t length = lead + bytes;
    void *       base   = file < 0 ? mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) :
                                     mmap(nullptr, length, PROT_READ, MAP_SHARED, file, offset - lead);
    if (base == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), "cannot map " + what);
    }
    return { static_cast<char *>(base) + lead, [=](char *) { munmap(base, length); } };
}

// The tensor's bytes: in its file if they lie together there, and else copied together.
static std::shared_ptr<char> mapped(const ggml_tensor * tensor, const Weights::Source & source) {
    llama_file file(source.path.c_str(), "rb");
    check_length(file, tensor, source);
    const std::string what = std::string(tensor->name) + " from " + source.path;
    if (const size_t offset = source.runs[0].first; source.runs.size() == 1) {
        return map_or_throw(offset % PAGE, ggml_nbytes(tensor), file.file_id(), offset, what);
    }
    const auto copy = map_or_throw(0, ggml_nbytes(tensor), -1, 0, what);
    char *     to   = copy.get();
    for (const auto & [offset, bytes] : source.runs) {
        file.seek(offset, SEEK_SET);
        file.read_raw(std::exchange(to, to + bytes), bytes);
        bytes_read++;  // they count in full when they are packed
    }
    return copy;
}

// Whether it is a GPU's memory in which weights can stay in their file: Metal's, which is RAM.
static bool maps(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    if (!device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        return false;
    }
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    return props.caps.buffer_from_host_ptr && type == ggml_backend_dev_buffer_type(device);
}

void Weights::leave_on_disk(std::set<std::string> names, size_t bytes) {
    on_disk = std::move(names);
    experts = std::make_shared<Experts>(bytes);
}

void Weights::place(ggml_tensor * tensor, ggml_backend_buffer_type_t type, const Source & source, Copies & copies) {
    tensor->buffer = nullptr;
    if (type == ggml_backend_cpu_buffer_type() && on_disk.count(tensor->name)) {
        check_length(llama_file(source.path.c_str(), "rb"), tensor, source);
        return experts->add(tensor, source.path, source.runs);
    }
    held.push_back(tensor);
    // A slice starts at any row, which the CPU can read wherever it lies.
    const size_t past = source.runs.size() == 1 ? source.runs[0].first % ggml_backend_buft_get_alignment(type) : 0;
    if (type != ggml_backend_cpu_buffer_type() || past % sizeof(float) != 0 || source.path.empty()) {
        copies[type].emplace_back(tensor, source);
        return;
    }
    char * data = mappings.emplace_back(mapped(tensor, source)).get();
    buffers.emplace_back(ggml_backend_cpu_buffer_from_ptr(data - past, past + ggml_nbytes(tensor)));
    ggml_backend_tensor_alloc(buffers.back().get(), tensor, data);
    if (source.runs.size() > 1) {
        joined.insert(tensor);
    }
    if (source.fits) {
        unread.push_back(tensor);
    } else {
        all_fit = false;
    }
}

// Metal asks for each buffer to stay resident, many times a second. So neighbours in a file are mapped as
// one, and a tensor that has none is left to be copied into the buffer of all such.
void Weights::map_neighbours(ggml_backend_buffer_type_t type, Listed listed) {
    const auto start  = [](const auto & each) { return each.second.runs[0].first; };
    const auto end    = [&](const auto & each) { return start(each) + ggml_nbytes(each.first); };
    const auto usable = [&](const auto & each) {
        return !each.second.path.empty() && each.second.runs.size() == 1 && start(each) % ggml_backend_buft_get_alignment(type) == 0;
    };
    const auto apart  = [&](const auto & a, const auto & b) {
        return !usable(a) || !usable(b) || a.second.path != b.second.path || start(b) - end(a) >= PAGE;
    };
    std::sort(listed.begin(), listed.end(), [](const auto & a, const auto & b) {
        return std::tie(a.second.path, a.second.runs) < std::tie(b.second.path, b.second.runs);
    });
    for (auto first = listed.begin(), last = first; first != listed.end(); first = last + 1) {
        last = std::min(std::adjacent_find(first, listed.end(), apart), listed.end() - 1);
        if (last == first) {
            continue;
        }
        const std::string & path = first->second.path;
        const llama_file    file(path.c_str(), "rb");
        check_length(file, last->first, last->second);
        const size_t offset = start(*first), bytes = end(*last) - offset;
        size_t       largest = 0;
        std::for_each(first, last + 1, [&](const auto & each) { largest = std::max(largest, ggml_nbytes(each.first)); });
        char * data = mappings.emplace_back(map_or_throw(offset % PAGE, bytes, file.file_id(), offset, path)).get();
        if (!buffers.emplace_back(ggml_backend_dev_buffer_from_host_ptr(ggml_backend_buft_get_device(type), data, bytes, largest))) {
            throw std::runtime_error(path + " cannot be mapped into " + ggml_backend_buft_name(type));
        }
        std::for_each(first, last + 1, [&](const auto & each) {
            ggml_backend_tensor_alloc(buffers.back().get(), each.first, data + (start(each) - offset));
            read_in(each.first, static_cast<char *>(each.first->data));
        });
    }
}

void Weights::load(llama_model & model, const json & extents, bool with_output, const json & slices) {
    Copies copies;
    slice_context.reset(ggml_init({ (slices.size() + 1) * ggml_tensor_overhead(), nullptr, true }));
    for (auto & [name, tensor] : model.tensors_by_name) {
        ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(tensor->buffer);
        const bool tied_copy = tensor == model.output && tensor != model.tok_embd;
        const bool tied_table = tensor == model.tok_embd && model.output && tensor != model.output;
        if (const auto own = slices.find(name); own != slices.end() && !tied_table && (with_output || tensor != model.output)) {
            ggml_tensor * slice = sliced[name] = ggml_new_tensor_3d(slice_context.get(), tensor->type, tensor->ne[0], own->at("rows"), tensor->ne[2]);
            place(ggml_set_name(slice, name.c_str()), type, { own->at("path"), own->at("runs"), own->at("fits") }, copies);
        }
        if (const auto own = extents.find(name); own != extents.end() && (with_output || !tied_copy)) {
            place(tensor, type, { own->at(0), { { own->at(1), ggml_nbytes(tensor) } }, own->at(2) }, copies);
        }
    }

    for (auto & [type, listed] : copies) {
        if (maps(type)) {
            map_neighbours(type, listed);
            listed.erase(std::remove_if(listed.begin(), listed.end(), [](const auto & each) { return each.first->data; }), listed.end());
        }
        std::vector<ggml_tensor *> tensors;
        std::transform(listed.begin(), listed.end(), std::back_inserter(tensors), [](const auto & each) { return each.first; });
        if (!listed.empty() && !buffers.emplace_back(ggml_backend_buft_alloc_buffer_n(type, tensors.data(), tensors.size()))) {
            throw std::runtime_error(std::string("the weights do not fit in ") + ggml_backend_buft_name(type));
        }
        for (const auto & [tensor, source] : listed) {
            if (!source.path.empty()) {
                const auto data = mapped(tensor, source);
                read_in(tensor, data.get());
                ggml_backend_tensor_set(tensor, data.get(), 0, ggml_nbytes(tensor));
            }
        }
    }
    for (auto & buffer : buffers) {
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
}

void Weights::note(ggml_cgraph * graph) {
    std::for_each_n(graph->leafs, graph->n_leafs, [](const ggml_tensor * leaf) {
        if (is_nowhere(leaf) || (Levels::is_weight(leaf) && !leaf->data)) {
            throw std::runtime_error(std::string("this stage needs ") + leaf->name + ", and was not given it");
        }
    });
    if (experts) {
        experts->note(graph);
    }
    for (int i = 0; i < graph->n_nodes && !unread.empty(); i++) {
        if (const ggml_tensor * node = graph->nodes[i]; kernels::reads_panels(node)) {
            multiplied.insert(kernels::holder_of_panels(node->src[0]));
        }
    }
}

void Weights::add_bytes(std::map<std::string, size_t> & by_memory) const {
    for (const ggml_tensor * tensor : held) {
        by_memory[ggml_backend_buffer_name(tensor->buffer)] += ggml_nbytes(tensor);
    }
    if (experts) {
        by_memory["cache of experts"] = experts->held_bytes();
    }
}

void Weights::read(bool pack, int threads) {
    if (experts) {
        experts->start();
    }
    std::vector<ggml_tensor *> to_pack;
    for (ggml_tensor * tensor : std::exchange(unread, {})) {
        if (pack && all_fit && multiplied.count(tensor)) {
            to_pack.push_back(tensor);
        } else if (const auto slice = sliced.find(tensor->name); slice == sliced.end() || slice->second == tensor) {
            read_in(tensor, (char *) tensor->data);  // but not a tied table, of which a token reads one row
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
        if (joined.count(tensor)) {  // its bytes have gone, so nothing may read them
            mmap(tensor->data, ggml_nbytes(tensor), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        } else {
            advise(tensor, (char *) tensor->data, POSIX_MADV_RANDOM);  // as an embedding's rows are
        }
    }
}

using Written = std::map<const ggml_tensor *, std::string>;

static ggml_backend_buffer_t allocate_nowhere(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_i buffer = {};
    buffer.get_base              = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(4096); };
    buffer.memset_tensor         = [](ggml_backend_buffer_t, ggml_tensor *, uint8_t, size_t, size_t) {};
    buffer.free_buffer           = [](ggml_backend_buffer_t own) { delete static_cast<Written *>(own->context); };
    buffer.set_tensor            = [](ggml_backend_buffer_t own, ggml_tensor * tensor, const void * data, size_t, size_t bytes) {
        (*static_cast<Written *>(own->context))[tensor].assign(static_cast<const char *>(data), bytes);
    };
    buffer.get_tensor            = [](ggml_backend_buffer_t, const ggml_tensor *, void *, size_t, size_t) {};
    buffer.clear                 = [](ggml_backend_buffer_t, uint8_t) {};
    return ggml_backend_buffer_init(type, buffer, new Written, size);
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

std::string written_nowhere(const ggml_tensor * tensor) {
    return static_cast<Written *>(tensor->buffer->context)->at(tensor);
}

bool is_nowhere(const ggml_tensor * tensor) {
    return tensor->buffer && ggml_backend_buffer_get_type(tensor->buffer) == ggml_backend_dev_buffer_type(nowhere());
}

}  // namespace stagemesh
