// Takes drafts back on a recurrent model, without a copy of the state for each token.
//
// A slot keeps one older state, and the inputs of every recurrence for each token since. Going back
// runs only those ops again, from that state, which gives the bits that they gave the first time.
// No weight matrix is read. It is all made of upstream's ops, so it runs wherever the layers do.
#pragma once

#include "ggml-cpp.h"
#include "llama.h"
#include "recurrence.h"

#include <map>
#include <string>

class llm_graph_result;
struct llm_graph_params;
struct llama_ubatch;

namespace stagemesh {

class Journal {
  public:
    static constexpr int REWIND = 128;
    // The older state is brought forward when the log is full, so the spare rows say how seldom.
    static constexpr int ROWS = REWIND + 32;
    // The most nodes that logging adds to a graph for each recurrence.
    static constexpr int NODES = 16;

    static size_t bytes_a_slot(const Recurrence & recurrence) {
        return (recurrence.state_floats() + ROWS * recurrence.token_floats()) * sizeof(float);
    }

    explicit Journal(int slots) : since(slots, NONE) {}

    // Makes a finished graph log its recurrences' inputs.
    void edit_graph(llm_graph_result & result, const llm_graph_params & params);

    // Call it before a window is computed. One with no outputs holds no draft, so it is not logged.
    void expect(llama_context * context, llama_seq_id slot, llama_pos position, int size, bool outputs);

    // Moves the slot's state back, for good. False if that is further than the log reaches.
    bool rewind(llama_context * context, llama_seq_id slot, llama_pos position);

    // Call it when the slot's state has been replaced.
    void forget(llama_seq_id slot) { since.at(slot) = NONE; }

    // Takes the memory of the longest way back.
    void reserve(llama_context * context);

    void add_bytes(std::map<std::string, size_t> & by_memory) const;

  private:
    static constexpr llama_pos NONE = -1;

    class Places;

    struct Entry {
        Recurrence                 recurrence;
        ggml_tensor *              older;  // a row for each slot
        std::vector<ggml_tensor *> logs;   // for each input, ROWS rows for each slot
        ggml_context_ptr           context;
        ggml_backend_buffer_ptr    buffer;
    };

    enum class Step { keep, catch_up, go_back };

    // An allocated graph, and its inputs.
    struct Replay {
        ggml_context_ptr owner;
        ggml_cgraph *    graph;
        ggml_tensor *    ids, *zero;
    };

    const Entry & entry_for(const Recurrence & recurrence);
    bool          logs(const llama_ubatch & ubatch) const;
    Replay        prepare(llama_context * context, Step step, llama_seq_id slot, int cell, size_t rows);
    void          run(llama_context * context, Step step, llama_seq_id slot, llama_pos position);

    std::vector<llama_pos>                            since;  // the position of each slot's older state
    std::map<std::pair<ggml_tensor *, size_t>, Entry> entries;
    ggml_backend_sched_ptr                            scheduler;
};

}  // namespace stagemesh
