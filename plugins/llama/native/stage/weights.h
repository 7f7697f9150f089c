// Gives memory to a stage's own weights and caches, and to no others.
#pragma once

#include "ggml-cpp.h"
#include "kernels/products/panels.h"
#include "support.h"

#include <map>
#include <memory>
#include <set>
#include <vector>

struct llama_model;

namespace stagemesh {

class Experts;

class Weights {
  public:
    struct Source {
        std::string                            path;  // empty for a stage that is only measured
        std::vector<std::pair<size_t, size_t>> runs;  // of bytes: each one's offset and length
        bool                                   fits;  // in memory
    };

    // Of the matrices with these names, those that would be in RAM are left to `experts`. Call it before `load`.
    void leave_on_disk(std::set<std::string> names, size_t bytes);

    std::shared_ptr<Experts> experts;

    // `extents` maps a tensor's name to its [path, offset, whether memory has room for it]. The others stay
    // placeholders. `slices` has this node's rows of divided matrices: see `Slice` in stage/sharing.py.
    void load(llama_model & model, const json & extents, bool with_output, const json & slices = json::object());

    ggml_tensor * slice_of(const std::string & name) const { return sliced.at(name); }

    // Learns which weights a graph multiplies. Throws if it reads a weight or a cache that is not here.
    void note(ggml_cgraph * graph);

    void add_bytes(std::map<std::string, size_t> & by_memory) const;

    // Reads those that stay in their files. With `pack`, and memory for all, the kernels get a packed
    // copy of each that is multiplied, and its file's pages are let go.
    void read(bool pack, int threads);

  private:
    using Listed = std::vector<std::pair<ggml_tensor *, Source>>;
    using Copies = std::map<ggml_backend_buffer_type_t, Listed>;

    void place(ggml_tensor * tensor, ggml_backend_buffer_type_t type, const Source & source, Copies & copies);
    void map_neighbours(ggml_backend_buffer_type_t type, Listed listed);

    std::set<std::string>                on_disk;
    ggml_context_ptr                     slice_context;
    std::map<std::string, ggml_tensor *> sliced;
    std::vector<const ggml_tensor *>     held;
    std::set<const ggml_tensor *>        joined;  // slices whose rows were copied together, since they lie apart in their file
    std::vector<ggml_tensor *>           unread;
    std::set<const ggml_tensor *>        multiplied;
    bool                                 all_fit = true;
    kernels::Panels                      panels;
    std::vector<std::shared_ptr<char>>   mappings;
    std::vector<ggml_backend_buffer_ptr> buffers;
};

// A device whose buffers take no memory. The whole graph is built before it is cut, so the caches
// of other stages' layers have to exist somewhere.
ggml_backend_dev_t nowhere();
bool               is_nowhere(const ggml_tensor * tensor);

// It does keep the constants that llama.cpp writes beside a cache, such as the rotation of a quantized one.
std::string written_nowhere(const ggml_tensor * tensor);

}  // namespace stagemesh
