#include "llama.h"
#include "support.h"

extern "C" {
#include "include/quantize.h"
}

using namespace stagemesh;

bool sm_quantize(const char * source, const char * target, int file_type) {
    return guarded([&] {
        llama_model_quantize_params params = llama_model_quantize_default_params();
        params.ftype                       = static_cast<llama_ftype>(file_type);
        params.max_buf_size                = 64 << 20;
        if (llama_model_quantize(source, target, &params) != 0) {
            throw std::runtime_error(with_logged_errors("llama.cpp's quantizer failed"));
        }
        return true;
    });
}
