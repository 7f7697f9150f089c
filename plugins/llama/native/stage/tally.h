// Has a stage opened with every buffer counted, and none made. So what is measured is the very code
// that will run, with each device's own padding, ops and ways of splitting a graph.
#pragma once

#include "ggml-backend-impl.h"
#include "support.h"

#include <map>

struct llama_context;

namespace stagemesh {

// While it lives, nothing in this process may compute, or allocate for good.
class Tally {
  public:
    explicit Tally(const json & gpus);
    ~Tally();

    // The most bytes that were held at once, by the name of each GPU. RAM's name is empty.
    json peaks() const;

  private:
    struct Use {
        size_t now = 0, peak = 0;
    };

    struct Replaced {
        ggml_backend_buffer_type_i calls;
        Use *                      use;
    };

    static ggml_backend_buffer_t pretend(ggml_backend_buffer_type_t type, size_t size);

    void count(ggml_backend_buffer_type_t type, const std::string & memory);

    std::map<std::string, Use>                     uses;
    std::map<ggml_backend_buffer_type_t, Replaced> types;
};

// Has the context's buffers grow as far as any frame can make them.
void reserve_every_frame(llama_context & context);

}  // namespace stagemesh
