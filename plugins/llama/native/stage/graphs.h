// Keeps a graph for each recent shape of frame, where llama.cpp keeps only the last. Drafts change
// the width at nearly every frame, and a GPU replays its launches only for a graph that it has seen.
// All compute in the context's own buffers, so that keeping one takes none of a device's memory.
#pragma once

#include "llama-context.h"
#include "window.h"

#include <list>

namespace stagemesh {

class Graphs {
  public:
    static constexpr int WIDEST = 64;

    explicit Graphs(llama_context & context) : context(context) {}
    ~Graphs() { put_back(); }

    // Gives the context the graph of the last frame that was like the next.
    void choose(const std::vector<Window> & frame);

  private:
    struct Kept {
        std::vector<int>           shape;
        llama_context::graph_state state;
    };

    void put_back();

    llama_context & context;
    std::list<Kept> kept;          // the most recently used first
    bool            lent = false;  // whether the first holds the context's own graph meanwhile
};

}  // namespace stagemesh
