// Compares a device with the CPU, on one layer of attention, experts and a dense feed-forward.
#include "common.h"
#include "devices.h"
#include "ggml-cpp.h"
#include "kernels/kernels.h"
#include "options.h"
#include "support.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

extern "C" {
#include "include/devices.h"
}

using namespace stagemesh;

// A token uses every expert, so that no rounding can route it differently.
static constexpr int WIDTH = 256, HEADS = 2, EXPERTS = 2, ROWS = 61;

// A GPU has other kernels for a prompt, a draft and one token.
static constexpr int FRAMES[] = { 40, 5, 1 };

static bool can_be_a_matrix(ggml_type type) {
    const bool only_activations = type == GGML_TYPE_Q8_1 || type == GGML_TYPE_Q8_K;
    return type == GGML_TYPE_F32 || (ggml_get_type_traits(type)->to_float && !only_activations);
}

static ggml_type type_named(const std::string & name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        if (can_be_a_matrix(ggml_type(type)) && name == ggml_type_name(ggml_type(type))) {
            return ggml_type(type);
        }
    }
    throw std::runtime_error(name + " is not a type of weights");
}

// The quantizers of these take seconds to start. But any bits are a block of theirs.
static bool has_grid(ggml_type type) {
    return ggml_quantize_requires_imatrix(type) || type == GGML_TYPE_IQ1_M || type == GGML_TYPE_IQ2_S ||
           type == GGML_TYPE_IQ3_XXS || type == GGML_TYPE_IQ3_S;
}

static std::vector<char> random_row(ggml_type type, std::mt19937 & random, float scale) {
    std::vector<float> values(WIDTH);
    std::vector<char>  row(ggml_row_size(type, WIDTH));
    if (!has_grid(type)) {
        std::generate(values.begin(), values.end(), [&] { return std::normal_distribution<float>(0, scale)(random); });
        ggml_quantize_chunk(type, values.data(), row.data(), 0, 1, WIDTH, nullptr);
        return row;
    }
    for (float size = 0; !(size > scale / 1.5f && size < scale * 1.5f);) {
        std::generate(row.begin(), row.end(), std::ref(random));
        ggml_get_type_traits(type)->to_float(row.data(), values.data(), WIDTH);
        size = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0f) / WIDTH);
    }
    return row;
}

// Rows are slow to make, so each is put together from the blocks of a few.
static void fill(ggml_tensor * tensor, std::mt19937 & random, float scale) {
    std::vector<char> made;
    for (int i = 0; i < ROWS; i++) {
        const auto row = random_row(tensor->type, random, scale);
        made.insert(made.end(), row.begin(), row.end());
    }
    for (size_t at = 0, block = tensor->nb[0]; at < ggml_nbytes(tensor); at += block) {
        memcpy(static_cast<char *>(tensor->data) + at, &made[random() % (made.size() / block) * block], block);
    }
}

static void write_model(const char * path, ggml_type type) {
    const gguf_context_ptr file(gguf_init_empty());
    gguf_set_val_str(file.get(), "general.architecture", "qwen2moe");
    gguf_set_val_str(file.get(), "tokenizer.ggml.model", "none");
    gguf_set_val_f32(file.get(), "qwen2moe.attention.layer_norm_rms_epsilon", 1e-6f);
    const std::map<std::string, int> sizes = {
        { "block_count", 1 },           { "context_length", 256 },        { "vocab_size", WIDTH },
        { "embedding_length", WIDTH },  { "feed_forward_length", WIDTH }, { "expert_feed_forward_length", WIDTH },
        { "expert_count", EXPERTS },    { "expert_used_count", EXPERTS }, { "attention.head_count", HEADS },
    };
    for (const auto & [key, size] : sizes) {
        gguf_set_val_u32(file.get(), ("qwen2moe." + key).c_str(), size);
    }

    const ggml_context_ptr context(ggml_init({ 20 * WIDTH * WIDTH * sizeof(float), nullptr, false }));
    std::mt19937           random(0);
    const auto add = [&](const std::string & name, ggml_type kind, float scale, int rows, int matrices = 1) {
        ggml_tensor * tensor = ggml_new_tensor_3d(context.get(), kind, WIDTH, rows, matrices);
        fill(tensor, random, scale);
        gguf_add_tensor(file.get(), ggml_set_name(tensor, (name + ".weight").c_str()));
    };
    const float unit = 1 / std::sqrt(float(WIDTH));
    add("token_embd", GGML_TYPE_F32, 0.1f, WIDTH);  // small, so that the logits are the layer's work
    add("output", type, unit, WIDTH);
    for (const char * norm : { "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm" }) {
        add(norm, GGML_TYPE_F32, 1, 1);
    }
    for (const std::string part : { "q", "k", "v", "output" }) {
        add("blk.0.attn_" + part, type, unit, WIDTH);
    }
    add("blk.0.ffn_gate_inp", GGML_TYPE_F32, unit, EXPERTS);
    add("blk.0.ffn_gate_inp_shexp", GGML_TYPE_F32, unit, 1);
    for (const std::string part : { "gate", "up", "down" }) {
        add("blk.0.ffn_" + part + "_exps", type, unit, WIDTH, EXPERTS);
        add("blk.0.ffn_" + part + "_shexp", type, unit, WIDTH);
    }
    if (!gguf_write_to_file(file.get(), path, false)) {
        throw std::runtime_error(with_logged_errors(std::string("cannot write ") + path));
    }
}

// For each frame, those of all its tokens.
static std::vector<std::vector<float>> logits_on(ggml_backend_dev_t device, const char * path) {
    ggml_backend_dev_t gpus[] = { is_cpu(device) ? nullptr : device, nullptr };
    llama_model_params loading = model_params({ { "attached_tokens", 0 } });
    loading.devices            = gpus;
    loading.use_extra_bufts    = false;
    const llama_model_ptr model = open_model(path, loading);

    llama_context_params params = llama_context_default_params();
    params.n_ctx                = 256;
    params.n_batch = params.n_ubatch = FRAMES[0];
    params.n_threads = params.n_threads_batch = 1;
    const llama_context_ptr context           = open_context(model.get(), params);

    std::vector<std::vector<float>> frames;
    common_batch                    batch(context.get());
    llama_pos                       position = 0;
    for (const int width : FRAMES) {
        batch.clear();
        for (int i = 0; i < width; i++, position++) {
            batch.add(position * 7 % WIDTH, position, 0, true);
        }
        if (llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
            throw std::runtime_error(with_logged_errors("llama.cpp could not compute a frame"));
        }
        const float * logits = llama_get_logits(context.get());
        frames.emplace_back(logits, logits + width * WIDTH);
    }
    return frames;
}

const char * sm_weight_types(const char * header_path) {
    return guarded([&] {
        const gguf_context_ptr header(header_path ? gguf_init_from_file(header_path, { true, nullptr }) : nullptr);
        if (header_path && !header) {
            throw std::runtime_error(with_logged_errors("the model's header is damaged"));
        }
        std::set<std::string> names;
        for (int64_t i = 0; i < (header ? gguf_get_n_tensors(header.get()) : int64_t(GGML_TYPE_COUNT)); i++) {
            if (const ggml_type type = header ? gguf_get_tensor_type(header.get(), i) : ggml_type(i); can_be_a_matrix(type)) {
                names.insert(ggml_type_name(type));
            }
        }
        return reply_json(names);
    });
}

const char * sm_device_test(const char * name, const char * type, const char * path) {
    return guarded([&] {
        write_model(path, type_named(type));
        const auto found = logits_on(device_named(name), path);
        kernels::install(false);
        const std::shared_ptr<void> restore(nullptr, [](void *) { kernels::install(true); });
        const auto                  right = logits_on(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), path);
        double                      worst = 0;
        for (size_t frame = 0; frame < right.size(); frame++) {
            double off = 0, size = 0;
            for (size_t i = 0; i < right[frame].size(); i++) {
                off += std::pow(found[frame][i] - right[frame][i], 2);
                size += std::pow(right[frame][i], 2);
            }
            if (!std::isfinite(off / size)) {
                return reply("null");
            }
            worst = std::max(worst, std::sqrt(off / size));
        }
        return reply_json(worst);
    });
}
