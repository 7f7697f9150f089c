// How the leader of a shared stage has the others compute each pass with it.
#pragma once

#include "../window.h"
#include "wires.h"

struct llama_context;

namespace stagemesh {

struct Order {
    std::vector<Window> windows;
    std::string         activations;
    int                 candidates;  // how many of each token's highest logits the leader needs, or 0 for all
};

class Crew {
  public:
    explicit Crew(const json & settings);

    Wires               wires;
    std::vector<double> computing;  // at the leader: each node's seconds, until it clears them

    bool leads() const { return wires.rank == 0; }

    void give(const std::vector<Window> & windows, std::string_view activations, int candidates, const llama_context & context);

    // It readies the context to build the leader's graph. An order has `most` bytes of activations at most.
    // There is none if the leader has only reassured it.
    std::optional<Order> take(llama_context & context, size_t most);

    // After the pass. It throws `PeerLost` unless every node has computed its share.
    void finish();

  private:
    void begin();

    const double patience;
    const int    checkpoints;  // of a slot
    int          slow_passes;  // that are still to come
    double       start = 0;
};

}  // namespace stagemesh
