#include "state.h"

#include "llama-io.h"
#include "llama-memory.h"
#include "weights.h"

#include <cstring>
#include <stdexcept>

namespace stagemesh {

namespace {

// Some rows of a cache, as far as this node holds them: all, none, or a share of each.
struct Rows {
    ggml_tensor * tensor;
    size_t        offset, size;

    Rows(ggml_tensor * given, size_t from, size_t bytes) : tensor(given), offset(from), size(bytes) {
        if (const ggml_tensor * whole = given->view_src ? given->view_src : given; is_nowhere(whole)) {
            tensor           = static_cast<ggml_tensor *>(whole->extra);
            const size_t row = tensor ? tensor->nb[1] : 0;
            offset           = (given->view_offs + from) / whole->nb[1] * row;
            size             = bytes / whole->nb[1] * row;
        }
    }
};

struct Writer : llama_io_write_i {
    const Put & put;
    size_t      count = 0;
    Bytes       staged;

    explicit Writer(const Put & put) : put(put) {}

    void write(const void * data, size_t size) override {
        count += size;
        if (put) {
            put(data, size);
        }
    }

    void write_tensor(ggml_tensor * whole, size_t from, size_t bytes) override {
        const auto [tensor, offset, size] = Rows(whole, from, bytes);
        if (!tensor) {
            return;
        }
        if (!put || ggml_backend_buffer_is_host(tensor->buffer)) {
            return write(static_cast<char *>(tensor->data) + offset, size);
        }
        staged.resize(size);
        ggml_backend_tensor_get(tensor, staged.data(), offset, size);
        write(staged.data(), size);
    }

    size_t n_bytes() override { return count; }
};

struct Reader : llama_io_read_i {
    const Get & get;
    size_t      count = 0;
    Bytes       staged;

    explicit Reader(const Get & get) : get(get) {}

    void read(void * data, size_t size) override {
        count += size;
        get(data, size);
    }

    void read_tensor(ggml_tensor * whole, size_t from, size_t bytes) override {
        const auto [tensor, offset, size] = Rows(whole, from, bytes);
        if (!tensor) {
            return;
        }
        if (ggml_backend_buffer_is_host(tensor->buffer)) {
            return read(static_cast<char *>(tensor->data) + offset, size);
        }
        staged.resize(size);
        read(staged.data(), size);
        ggml_backend_tensor_set(tensor, staged.data(), offset, size);
    }

    size_t n_bytes() override { return count; }
};

}  // namespace

size_t write_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Put & put) {
    llama_synchronize(context);
    Writer writer(put);
    llama_get_memory(context)->state_write(writer, id, flags);
    return writer.count;
}

void read_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Get & get) {
    llama_synchronize(context);
    Reader reader(get);
    llama_get_memory(context)->state_read(reader, id, flags);
}

Bytes state_of(llama_context * context, llama_seq_id id, llama_state_seq_flags flags) {
    Bytes state;
    state.reserve(write_state(context, id, flags, {}));
    write_state(context, id, flags, [&](const void * data, size_t size) {
        state.insert(state.end(), static_cast<const uint8_t *>(data), static_cast<const uint8_t *>(data) + size);
    });
    return state;
}

void set_state(llama_context * context, llama_seq_id id, llama_state_seq_flags flags, const Bytes & state) {
    size_t at = 0;
    read_state(context, id, flags, [&](void * data, size_t size) {
        if (size > state.size() - at) {
            throw std::runtime_error("a saved state ends too soon");
        }
        memcpy(data, state.data() + at, size);
        at += size;
    });
}

}  // namespace stagemesh
