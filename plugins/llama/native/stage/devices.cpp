#include "ggml-cpp.h"
#include "kernels/kernels.h"
#include "support.h"

#include <algorithm>
#include <cmath>
#include <ctime>

extern "C" {
#include "include/model.h"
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
        return 0;  // too full to be of use
    }
    ggml_backend_buffer_clear(buffer.get(), 0);

    // A CPU is timed by this process's own use of it, or a moment's load would skew every plan.
    const bool cpu = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
    if (cpu && kernels::reads_panels(result)) {
        matrix->extra = matrix->data;  // a stage packs its weights, and zeros are their own packing
    }
    const auto now = [&] { return cpu ? double(std::clock()) / CLOCKS_PER_SEC / threads : ggml_time_us() / 1e6; };
    double     best = INFINITY;
    for (int run = 0; run < 8; run++) {
        const double start = now();
        ggml_backend_graph_compute(backend.get(), graph);
        best = std::min(best, now() - start + 1e-6);
    }
    return ggml_nbytes(matrix) / best;
}

static std::string vector_instructions(ggml_backend_dev_t cpu) {
    std::string names;
    auto        features = find<ggml_backend_get_features_t>(cpu, "ggml_backend_get_features");
    for (auto * feature = features(ggml_backend_dev_backend_reg(cpu)); feature->name; feature++) {
        names += std::string(names.empty() ? "" : " ") + feature->name;
    }
    return kernels::available() ? names : names + " NO_WINDOW_KERNELS";
}

// Metal calls its device a GPU, not an integrated one.
static bool shares_ram(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU ||
           ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)) == std::string("MTL");
}

const char * sm_devices(int threads) {
    return guarded([&] {
        json devices = json::array();
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            ggml_backend_dev_t     device = ggml_backend_dev_get(i);
            ggml_backend_dev_props props;
            ggml_backend_dev_get_props(device, &props);
            const bool cpu = props.type == GGML_BACKEND_DEVICE_TYPE_CPU;
            if (props.type != GGML_BACKEND_DEVICE_TYPE_ACCEL) {
                devices.push_back({
                    { "device",
                      {
                          { "name", props.name },
                          { "description", props.description },
                          { "gpu", !cpu },
                          { "free", props.memory_free },
                          { "total", props.memory_total },
                          { "shared", shares_ram(device) },
                      } },
                    { "speed", speed(device, threads, GGML_TYPE_Q8_0, 24576) },
                    // Small enough for the cache, so that only unpacking is timed.
                    { "lean_speed", cpu ? speed(device, threads, GGML_TYPE_IQ3_XXS, 512 * threads) : 0 },
                    { "instructions", cpu ? vector_instructions(device) : "" },
                });
            }
        }
        return reply_json(devices);
    });
}
