#include "llama-model.h"
#include "mtmd.h"
#include "stage/options.h"

#include <algorithm>

#ifdef __GLIBC__
#include <malloc.h>
#endif

extern "C" {
#include "include/projector.h"
}

using namespace stagemesh;

namespace {

// Each row's four rotary positions, from `start`. The last axis counts no positions.
std::vector<int> offsets_of(const mtmd_input_chunk * tile, llama_pos start) {
    std::vector<int> offsets;
    for (size_t row = 0; row < mtmd_input_chunk_get_n_tokens(tile); row++) {
        const mtmd_decoder_pos at = mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(tile), start, row);
        offsets.insert(offsets.end(), { int(at.t) - start, int(at.y) - start, int(at.x) - start, int(at.z) });
    }
    return offsets;
}

}  // namespace

struct sm_projector {
    const std::string                     path;
    mtmd_context_params                   params = mtmd_context_params_default();
    llama_model_ptr                       model;  // with no weights, for its vocabulary and sizes
    mtmd::context_ptr                     context;
    mtmd::input_chunks_ptr                chunks;
    std::vector<const mtmd_input_chunk *> tiles;
    size_t                                widest = 0;

    sm_projector(const char * file, const char * header, const char * gpu, int threads) : path(file) {
        ggml_backend_dev_t no_gpus[] = { nullptr };
        llama_model_params bare      = model_params({ { "attached_tokens", 0 } });
        bare.devices                 = no_gpus;
        bare.no_alloc                = true;
        bare.use_extra_bufts         = false;
        model                        = open_model(header, bare);
        if (!llm_arch_supports_mixed_batch(model->arch)) {
            throw std::runtime_error("the " + model->arch_name() + " architecture computes images with a graph of their own, which stages cannot cut");
        }
        params.device        = ggml_backend_dev_by_name(gpu);
        params.use_gpu       = params.device;
        params.n_threads     = threads;
        params.print_timings = false;
        context.reset(mtmd_init_from_file(file, model.get(), params));
        if (!context) {
            throw std::runtime_error(with_logged_errors("llama.cpp cannot load it as this model's projector"));
        }
        if (!mtmd_support_vision(context.get())) {
            throw std::runtime_error("it is not for images");
        }
        rehearse();
    }

    // An image is laid out once, by itself, and then used wherever it stands in a prompt.
    void rehearse() {
        const mtmd::bitmap blank(3072, 2048, nullptr);
        const json         alone = lay_out({ blank.ptr.get() });
        if (std::count(alone.begin(), alone.end(), json(LLAMA_TOKEN_NULL))) {
            throw std::runtime_error("it was made for another model: this one lacks the tokens that it puts around an image");
        }
        json twice = alone;
        twice.insert(twice.end(), alone.begin(), alone.end());
        if (lay_out({ blank.ptr.get(), blank.ptr.get() }, 7) != twice) {
            throw std::runtime_error("its tokens or positions for an image depend on what precedes the image, which is not supported");
        }
        for (const mtmd_input_chunk * tile : tiles) {
            widest = std::max(widest, mtmd_input_chunk_get_n_tokens(tile));
        }
    }

    json lay_out(const std::vector<const mtmd_bitmap *> & images, llama_pos start = 0) {
        std::string marks;
        for (size_t count = 0; count < images.size(); count++) {
            marks += mtmd_get_marker(context.get());
        }
        const mtmd_input_text text = { marks.data(), marks.size(), false, true };
        tiles.clear();
        chunks.reset(mtmd_input_chunks_init());
        if (mtmd_tokenize(context.get(), chunks.get(), &text, images.data(), images.size()) != 0) {
            throw std::runtime_error(with_logged_errors("the projector cannot scale it"));
        }
        json layout = json::array();
        for (size_t index = 0; index < mtmd_input_chunks_size(chunks.get()); index++) {
            const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks.get(), index);
            if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
                size_t              count;
                const llama_token * tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
                std::copy_n(tokens, count, std::back_inserter(layout));
                continue;
            }
            tiles.push_back(chunk);
            layout.push_back({
                { "rows", mtmd_input_chunk_get_n_tokens(chunk) },
                { "span", mtmd_input_chunk_get_n_pos(chunk) },
                { "offsets", mtmd_decode_use_mrope(context.get()) ? offsets_of(chunk, start) : std::vector<int>() },
                { "two_way", mtmd_decode_use_non_causal(context.get(), chunk) },
            });
        }
        return layout;
    }

    json needs() const {
        const mtmd_memory_usage usage = mtmd_get_memory_usage(path.c_str(), params);
        size_t                  bytes = 0;
        for (const auto & [device, size] : usage.backend_mem_usage) {
            bytes += size;
        }
        return { { "memory", bytes }, { "width", usage.use_non_causal ? std::max<int>(widest, usage.image_max_tokens) : 0 } };
    }
};

sm_projector * sm_projector_open(const char * path, const char * header, const char * gpu, int threads) {
    return guarded([&] { return new sm_projector(path, header, gpu, threads); });
}

const char * sm_projector_measure(const char * path, const char * gpu) {
    return guarded([&] {
        mtmd_context_params params = mtmd_context_params_default();
        params.device              = ggml_backend_dev_by_name(gpu);
        params.use_gpu             = true;
        std::map<std::string, size_t> bytes;
        for (const auto & [device, size] : mtmd_get_memory_usage(path, params).backend_mem_usage) {
            bytes[device == params.device ? gpu : ""] += size;
        }
        if (bytes.empty()) {
            throw std::runtime_error(with_logged_errors("llama.cpp cannot size the projector"));
        }
        return reply_json(bytes);
    });
}

void sm_projector_close(sm_projector * projector) {
    delete projector;
}

const char * sm_projector_needs(const sm_projector * projector) {
    return guarded([&] { return reply_json(projector->needs()); });
}

const char * sm_projector_lay_out(sm_projector * projector, const char * pixels, uint32_t width, uint32_t height) {
    return guarded([&] {
        const mtmd::bitmap image(width, height, reinterpret_cast<const unsigned char *>(pixels));
        return reply_json(projector->lay_out({ image.ptr.get() }));
    });
}

void sm_projector_forget(sm_projector * projector) {
    projector->tiles.clear();
    projector->chunks.reset();
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

const char * sm_projector_encode(sm_projector * projector, size_t tile, size_t * size) {
    return guarded([&] {
        const mtmd_input_chunk * chunk = projector->tiles.at(tile);
        if (mtmd_encode_chunk(projector->context.get(), chunk) != 0) {
            throw std::runtime_error(with_logged_errors("the projector failed"));
        }
        *size = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(projector->model.get()) * sizeof(float);
        return reinterpret_cast<const char *>(mtmd_get_output_embd(projector->context.get()));
    });
}
