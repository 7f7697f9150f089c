// The form in which rows of activations cross a link.
#pragma once

#include "ggml.h"

#include <string>
#include <vector>

namespace stagemesh {

class RowFormat {
  public:
    // `name` is f32, bf16 or q8. A row of q8 is padded to whole blocks of 32, each with its own step.
    RowFormat(const std::string & name, int64_t floats);

    size_t bytes() const { return ggml_row_size(type, padded); }

    // Each gives what it was given if the format is f32, and otherwise lasts until its next call.
    const char * pack(const float * rows, size_t count);
    float *      unpack(const char * rows, size_t count);

  private:
    ggml_type          type;
    int64_t            floats, padded;
    std::vector<char>  packed;
    std::vector<float> plain;
};

}  // namespace stagemesh
