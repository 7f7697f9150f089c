// Prints a digest of each kernel's result on seeded inputs. Every CPU must print the same lines.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "isa.h"
#include "ops.h"
#include "products/multiplication.h"

using namespace stagemesh::kernels;

static std::mt19937 random_bits;
static ggml_context * context;

static float uniform() {
    return int32_t(random_bits()) * 0x1p-31f;
}

static ggml_tensor * floats(std::vector<int64_t> shape, float scale = 1, float mean = 0) {
    ggml_tensor * tensor = ggml_new_tensor(context, GGML_TYPE_F32, shape.size(), shape.data());
    std::generate_n((float *) tensor->data, ggml_nelements(tensor), [&] { return uniform() * scale + mean; });
    return tensor;
}

// Each block is random bytes, drawn again until its values are of a usual size.
static ggml_tensor * stored(ggml_type type, std::vector<int64_t> shape) {
    if (type == GGML_TYPE_F32) {
        return floats(shape);
    }
    ggml_tensor * tensor = ggml_new_tensor(context, type, shape.size(), shape.data());
    std::vector<float> values(ggml_blck_size(type));
    for (uint8_t * block = (uint8_t *) tensor->data; block < (uint8_t *) tensor->data + ggml_nbytes(tensor);) {
        std::generate_n(block, ggml_type_size(type), std::ref(random_bits));
        ggml_get_type_traits(type)->to_float(block, values.data(), values.size());
        const float limit = type == GGML_TYPE_NVFP4 ? 100 : 4;
        if (std::all_of(values.begin(), values.end(), [&](float x) { return std::abs(x) < limit; })) {
            block += ggml_type_size(type);
        }
    }
    return tensor;
}

static void print(const std::string & name, ggml_tensor * op) {
    const Kernel * kernel = kernel_for(op);
    GGML_ASSERT(kernel);
    std::vector<char> work(kernel->work_size(op, 1));
    static int ticket;
    kernel->compute(op, { 0, 1, work.data(), nullptr, [](ggml_threadpool *) {},
                          [](ggml_threadpool *, int value) { ticket = value; },
                          [](ggml_threadpool *, int value) { return std::exchange(ticket, ticket + value); } });
    const float * result = (const float *) op->data;
    GGML_ASSERT(std::all_of(result, result + ggml_nelements(op), [](float x) { return std::isfinite(x); }));
    GGML_ASSERT(std::any_of(result, result + ggml_nelements(op), [](float x) { return x != 0; }));
    printf("%016zx %s %s\n", std::hash<std::string_view>()({ (const char *) result, ggml_nbytes(op) }), ggml_op_name(op->op),
           name.c_str());
}

static void products() {
    for (int number = 0; number < GGML_TYPE_COUNT; number++) {
        ggml_tensor probe = {};
        const ggml_type type = probe.type = (ggml_type) number;
        if (!product_of(&probe)) {
            continue;
        }
        ggml_tensor * weights = stored(type, { 768, 70 });
        for (int width : { 1, 11 }) {
            print(ggml_type_name(type) + (" x " + std::to_string(width)), ggml_mul_mat(context, weights, floats({ 768, width })));
        }
    }
    ggml_tensor * ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, 2, 9);
    std::generate_n((int32_t *) ids->data, 18, [] { return random_bits() % 4; });
    ggml_tensor * experts = stored(GGML_TYPE_MXFP4, { 96, 40, 4 });
    print("mxfp4", ggml_mul_mat_id(context, experts, floats({ 96, 1, 9 }), ids));
}

static void attention(ggml_type type, int size, int width, float softcap) {
    constexpr int cells = 75;
    ggml_tensor * mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, cells, width);
    std::generate_n((ggml_fp16_t *) mask->data, cells * width, [] { return ggml_fp32_to_fp16(uniform() < 0.5 ? 0 : -INFINITY); });
    ggml_tensor *q = floats({ size, width, 6 }), *k = stored(type, { size, cells, 2 }), *v = stored(type, { size, cells, 2 });
    ggml_tensor * op = ggml_flash_attn_ext(context, q, k, v, mask, 0.2f, 0, softcap);
    ggml_flash_attn_ext_add_sinks(op, floats({ 6 }));
    print(ggml_type_name(type) + (" x " + std::to_string(width)), op);
}

// Inputs are drawn in braces, whose order is fixed, unlike that of a call's arguments.
static void recurrences() {
    ggml_tensor * net[] = { floats({ 64, 2, 5, 1 }, 0.1f), floats({ 64, 2, 5, 1 }, 0.1f), floats({ 64, 4, 5, 1 }),
                            floats({ 1, 4, 5, 1 }, 1, -1), floats({ 1, 4, 5, 1 }, 0.5f, 0.5f), floats({ 64, 64, 4, 1 }) };
    print("", ggml_gated_delta_net(context, net[0], net[1], net[2], net[3], net[4], net[5], 1));

    ggml_tensor * scan[] = { floats({ 16, 64, 4, 1 }), floats({ 64, 4, 5, 1 }), floats({ 4, 5, 1 }), floats({ 1, 4 }, 1, -1),
                             floats({ 16, 2, 5, 1 }), floats({ 16, 2, 5, 1 }), ggml_new_tensor_1d(context, GGML_TYPE_I32, 1) };
    *(int32_t *) scan[6]->data = 0;
    print("", ggml_ssm_scan(context, scan[0], scan[1], scan[2], scan[3], scan[4], scan[5], scan[6], 1));

    ggml_tensor * convolution[] = { floats({ 8, 144, 1 }), floats({ 4, 144 }) };
    print("", ggml_ssm_conv(context, convolution[0], convolution[1]));
}

int main() {
    fprintf(stderr, "The kernels use %s.\n", name_of(isa()));
    context = ggml_init({ 64 << 20, nullptr, false });
    products();
    for (ggml_type type : { GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0 }) {
        attention(type, 64, 1, 0);
        attention(type, 96, 13, 2);
    }
    recurrences();
    print("", ggml_rms_norm(context, floats({ 80, 3 }), 1e-5f));
    print("", ggml_gelu(context, floats({ 80, 3 }, 6)));
}
