// How an input's tokens become one vector, or one score.
#pragma once

#include "llama.h"
#include "window.h"

namespace stagemesh {

// What an encoder was trained to pool. NONE for a model that is no encoder.
enum llama_pooling_type pooling_of(const llama_model & model);

// Throws if it is a reranker whose file lacks something without which its scores mean nothing.
void check_reranker(const llama_model & model);

// The part of that which llama.cpp's graph does. Its mean is no part where that can be helped: it
// would be of one window alone, and summed in an order that depends on the rest of the frame.
enum llama_pooling_type pooling_in_graph(const llama_model & model);

// One of a window's inputs. Each has a sequence of its own in llama.cpp, and the first has the slot's.
struct Input {
    llama_seq_id sequence;
    int          first, size;  // among the window's tokens
};

std::vector<Input> inputs_of(const Window & window, int slots);

// A slot's vectors, which a long input adds to in each of its windows.
class Pool {
  public:
    // `first` is the window's first row in the frame that has just been computed.
    void add(llama_context * context, const Window & window, int slots, int first);

    // Those of the last window's inputs, one after another.
    const std::vector<float> & vectors() const { return pooled; }

  private:
    std::vector<float> pooled;
};

}  // namespace stagemesh
