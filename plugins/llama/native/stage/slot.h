// One slot's cache on one stage: going back in it, and copying it to and from other slots and files.
#pragma once

#include "journal.h"
#include "state.h"

#include <map>
#include <memory>
#include <string>

namespace stagemesh {

class SlotCache {
  public:
    // `journal` is null unless drafts are taken back by one. `attached` is null unless the stage has
    // one with a cache of its own, which is then copied along.
    SlotCache(llama_context * context, Journal * journal, llama_context * attached, llama_seq_id id) :
        context(context), attached(attached), journal(journal), id(id) {}

    // Drops all from `position` on. Throws unless all that comes before it is still held.
    void rewind(llama_pos position);

    // Keeps what a rewind cannot bring back: recurrent state, and sliding windows.
    void checkpoint(int number, llama_pos position);

    // These two replace all that the slot holds, checkpoints included, and go back to `position`.
    void fork(const SlotCache & source, llama_pos position);
    void load(const std::string & path, llama_pos position);

    // Goes back to `position` if it is past it. Throws if the file is too small, and else cuts it to size.
    void save(const std::string & path, llama_pos position);

  private:
    struct Checkpoint {
        llama_pos                    position;
        std::shared_ptr<const Bytes> state;  // forks share it
    };

    void   clear();
    bool   restore(llama_pos position);
    size_t write(const Put & put) const;

    llama_context *           context;
    llama_context *           attached;
    Journal *                 journal;
    llama_seq_id              id;
    std::map<int, Checkpoint> checkpoints;
};

}  // namespace stagemesh
