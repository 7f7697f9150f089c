#include "devices.h"

#include "ggml-cpp.h"
#include "kernels/kernels.h"
#include "support.h"

#include <algorithm>
#include <cmath>
#include <ctime>

extern "C" {
#include "include/devices.h"
}

using namespace stagemesh;

template <typename Function> static Function find(ggml_backend_dev_t device, const char * name) {
    return reinterpret_cast<Function>(ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name));
}

// Bytes of weights a second, for one token.
static double speed(ggml_backend_dev_t device, int threads, ggml_type type, int64_t rows) {
    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    if (!backend) {
        throw std::runtime_error(with_logged_errors(std::string("cannot start ") + ggml_backend_dev_name(device)));
    }
    if (auto set_threads = find<ggml_backend_set_n_threads_t>(device, "ggml_backend_set_n_threads")) {
        set_threads(backend.get(), threads);
    }
    const ggml_context_ptr context(ggml_init({ 3 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true }));
    ggml_tensor *          matrix = ggml_new_tensor_2d(context.get(), type, 4096, rows);
    ggml_tensor *          token  = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 4096);
    ggml_cgraph *          graph  = ggml_new_graph(context.get());
    ggml_tensor *          result = ggml_mul_mat(context.get(), matrix, token);
    ggml_build_forward_expand(graph, result);
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
    if (!buffer) {
        throw std::runtime_error(with_logged_errors("no room for a matrix"));
    }
    ggml_backend_buffer_clear(buffer.get(), 0);

    // A CPU is timed by this process's own use of it, or a moment's load would skew every plan.
    const bool cpu = is_cpu(device);
    if (cpu && kernels::reads_panels(result)) {
        matrix->extra = matrix->data;  // a stage packs its weights, and zeros are their own packing
    }
    const auto now = [&] { return cpu ? double(std::clock()) / CLOCKS_PER_SEC / threads : ggml_time_us() / 1e6; };
    double     best = INFINITY;
    for (int run = 0; run < 8; run++) {
        const double start = now();
        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error(with_logged_errors("a product failed"));
        }
        best = std::min(best, now() - start + 1e-6);
    }
    return ggml_nbytes(matrix) / best;
}

// A card's cache has up to a 170th of its memory (72 of 12,288 MiB), and would be timed in its place.
static int64_t rows_past_the_cache(ggml_backend_dev_t device) {
    size_t free, total;
    ggml_backend_dev_memory(device, &free, &total);
    const size_t bytes = std::min({ total / 16, free / 2, size_t(1) << 30 });
    return is_cpu(device) ? 24576 : GGML_PAD(bytes / ggml_row_size(GGML_TYPE_Q8_0, 4096) + 1, 32);
}

static json features(ggml_backend_dev_t device) {
    json found = json::object();
    if (auto list = find<ggml_backend_get_features_t>(device, "ggml_backend_get_features")) {
        for (auto * feature = list(ggml_backend_dev_backend_reg(device)); feature->name; feature++) {
            found[feature->name] = feature->value;
        }
    }
    if (is_cpu(device) && !kernels::available()) {
        found["NO_WINDOW_KERNELS"] = "1";
    }
    return found;
}

// Metal calls its device a GPU, not an integrated one.
static bool shares_ram(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU ||
           ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)) == std::string("MTL");
}

ggml_backend_dev_t stagemesh::device_named(const char * name) {
    if (ggml_backend_dev_t device = ggml_backend_dev_by_name(name)) {
        return device;
    }
    throw std::runtime_error(std::string(name) + " is no longer there");
}

const char * sm_devices() {
    return guarded([&] {
        json devices = json::array();
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            if (ggml_backend_dev_t device = ggml_backend_dev_get(i); ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_ACCEL) {
                devices.push_back({
                    { "device",
                      {
                          { "name", ggml_backend_dev_name(device) },
                          { "description", ggml_backend_dev_description(device) },
                          { "gpu", !is_cpu(device) },
                          { "free", 0 },
                          { "total", 0 },
                          { "shared", shares_ram(device) },
                      } },
                    { "features", features(device) },
                });
            }
        }
        return reply_json(devices);
    });
}

const char * sm_device_memory(const char * name) {
    return guarded([&] {
        size_t free, total;
        ggml_backend_dev_memory(device_named(name), &free, &total);
        return reply_json({ free, total });
    });
}

const char * sm_device_speed(const char * name, int threads, bool lean) {
    return guarded([&] {
        ggml_backend_dev_t device = device_named(name);
        return reply_json(lean ? speed(device, threads, GGML_TYPE_IQ3_XXS, 512 * threads) :
                                 speed(device, threads, GGML_TYPE_Q8_0, rows_past_the_cache(device)));
    });
}
