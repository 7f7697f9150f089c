// The ops that make a divided tensor whole: each node sends its share to the others, in strands.
#pragma once

#include "best.h"
#include "pattern.h"
#include "wires.h"

namespace stagemesh {

// Of units.
struct Run {
    int64_t first, end;

    int64_t size() const { return end - first; }
};

class Gather {
  public:
    static constexpr int MOST_STRANDS = 4;

    struct Form {
        int  strands;    // a share is computed and sent in so many, so that the link works meanwhile
        bool rounded;    // to 8 bits, just as the products that read it would round it
        // For logits, which only the leader needs: how many of each row's highest this pass needs, or 0 for all.
        const int * candidates;
    };

    // `edges` has where each node's run starts, and the end of the last.
    Gather(Wires & wires, const Pattern & pattern, std::vector<int64_t> edges, ggml_tensor * whole, Form form);

    static size_t wire_bytes(int64_t elements, bool rounded);

    // Those that are not empty.
    std::vector<Run> strands(int rank) const;

    ggml_tensor * send(ggml_context * context, ggml_tensor * strand);

    // Makes the whole tensor the op that joins these strands and the others' own, after the op `before` has.
    void receive(ggml_context * context, std::vector<ggml_tensor *> own, ggml_tensor * before);

    // The products that come next. A narrow frame is bound by memory, so their weights are fetched during the wait.
    std::vector<const ggml_tensor *> next;

  private:
    int64_t best_of(int64_t length) const;

    void fetch_ahead(int thread, int threads) const;
    void send_now(const ggml_tensor * strand);
    void receive_now();
    void place_best(const Best * best, Run run);
    void place(const char * share, Run run, bool rounded);

    Wires &                    wires;
    const std::vector<int64_t> parts, edges;
    ggml_tensor * const        whole;
    const Form                 form;
};

}  // namespace stagemesh
