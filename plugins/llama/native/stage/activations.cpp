#include "activations.h"

#include <algorithm>
#include <stdexcept>

namespace stagemesh {

static ggml_type type_named(const std::string & name) {
    if (name != "f32" && name != "bf16" && name != "q8") {
        throw std::runtime_error("'" + name + "' is not an activation type. Use f32, bf16 or q8");
    }
    return name == "f32" ? GGML_TYPE_F32 : name == "bf16" ? GGML_TYPE_BF16 : GGML_TYPE_Q8_0;
}

RowFormat::RowFormat(const std::string & name, int64_t floats) :
    type(type_named(name)), floats(floats), padded(GGML_PAD(floats, ggml_blck_size(type))) {}

const char * RowFormat::pack(const float * rows, size_t count) {
    if (type == GGML_TYPE_F32) {
        return (const char *) rows;
    }
    plain.assign(padded, 0);
    packed.resize(count * bytes());
    for (size_t row = 0; row < count; row++) {
        std::copy_n(rows + row * floats, floats, plain.begin());
        ggml_get_type_traits(type)->from_float_ref(plain.data(), packed.data() + row * bytes(), padded);
    }
    return packed.data();
}

float * RowFormat::unpack(const char * rows, size_t count) {
    if (type == GGML_TYPE_F32) {
        return (float *) rows;
    }
    // Each row overwrites the padding of the one before.
    plain.resize(count * floats + padded);
    for (size_t row = 0; row < count; row++) {
        ggml_get_type_traits(type)->to_float(rows + row * bytes(), plain.data() + row * floats, padded);
    }
    return plain.data();
}

}  // namespace stagemesh
