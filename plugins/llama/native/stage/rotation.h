// Rotary positions that differ from a window's own.
//
// Some models give an image's rows positions on several axes, and the whole image fewer positions
// than it has rows. llama.cpp would file its cache under those, where many rows share one. Here the
// cache keeps one position for each row, so that a slot goes back, forks and is saved as with text,
// and only the rotation sees the model's.
#pragma once

#include "window.h"

#include <array>

class llm_graph_result;

namespace stagemesh {

class Rotation {
  public:
    // For the next batch, which holds these windows' tokens in order.
    void follow(const std::vector<Window> & frame);

    void edit_graph(llm_graph_result & result) const;

  private:
    class Input;

    std::vector<std::array<int, 4>> positions;  // of each token in the batch; empty if none differs
};

}  // namespace stagemesh
