// One slot's cache on one stage: going back in it, and saving states to go back to.
#pragma once

#include "journal.h"

#include <map>
#include <vector>

namespace stagemesh {

class SlotCache {
  public:
    // `journal` is null unless drafts are taken back by one.
    SlotCache(llama_context * context, Journal * journal, llama_seq_id id) : context(context), journal(journal), id(id) {}

    // Drops all from `position` on. Throws unless all that comes before it is still held.
    void rewind(llama_pos position);

    // Saves what a rewind cannot bring back: recurrent state, and sliding windows.
    void save(int number, llama_pos position);

  private:
    struct Checkpoint {
        llama_pos            position;
        std::vector<uint8_t> state;
    };

    llama_context *           context;
    Journal *                 journal;
    llama_seq_id              id;
    std::map<int, Checkpoint> checkpoints;
};

}  // namespace stagemesh
