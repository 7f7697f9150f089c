// Experts that stay on disk, and are read when a token is routed to them.
//
// A layer's first product asks for all that the layer lacks, and then computes what is at hand while
// threads read the rest. When they have nothing else to read, they read a guess at the next layer's.
// Experts are read into their places and multiplied as the file has them: most leave before packing would pay.
#pragma once

#include "../kernels/products/supply.h"
#include "direct.h"
#include "ggml-cpp.h"
#include "routing.h"
#include "shelves.h"
#include "support.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace stagemesh {

class Experts {
  public:
    // So many bytes of them get no memory.
    explicit Experts(size_t on_disk) : on_disk(on_disk) {}

    ~Experts();

    void add(ggml_tensor * tensor, const std::string & path, const DirectFile::Runs & runs);

    // Learns how a graph uses them. Throws if anything but our own products would read one.
    void note(ggml_cgraph * graph);

    // After the first graphs, and before any is computed.
    void start();

    // Whether a read has failed. No later result can be trusted.
    bool failed() const { return has_failed; }

    void check() const;

    size_t held_bytes() const { return shelves ? shelves->bytes : 0; }

    json report() const;

    // It is called about once a second while a product waits and the disk delivers, on the graph's first thread.
    std::function<void()> on_progress = [] {};

  private:
    struct Tensor : kernels::Supply, Shelf {
        Tensor(Experts & owner, ggml_tensor * weights, const std::string & path, const DirectFile::Runs & runs);

        void order(const ggml_tensor * op, const ggml_cpu_team & team) override;
        void await(int32_t matrix, const ggml_cpu_team & team) override;

        void ask(const ggml_tensor * op);

        Experts &             owner;
        const ggml_tensor *   weights;
        const DirectFile      file;
        std::vector<Tensor *> later;             // those of its layer that take the same routing, itself first
        Tensor *              next   = nullptr;  // the first of the next layer, if it is the first of its own
        const ggml_tensor *   router = nullptr;
        double                hits   = 1;  // of the guesses that would have been read, the part that was right
    };

    using Queue = std::deque<std::pair<Tensor *, int32_t>>;  // of matrices

    void enqueue(Tensor & tensor, int32_t matrix);
    void expect(Tensor & first, const std::vector<int32_t> & likely);
    void judge_guess(Tensor & first, const std::vector<int32_t> & last);
    bool start_a_guess();
    void read();
    void wait(std::unique_lock<std::mutex> & lock, bool tell);

    const size_t                         on_disk;
    std::list<Tensor>                    tensors;
    std::vector<ggml_backend_buffer_ptr> buffers;
    std::optional<Shelves>               shelves;
    Guesser                              guesser;

    mutable std::mutex                       mutex;
    std::condition_variable                  asked, arrived;
    Queue                                    needed, guesses;
    Tensor *                                 guessed_for = nullptr;
    std::vector<int32_t>                     guessed;  // those of the guess that were not in memory
    int                                      reading = 0;
    uint64_t                                 products = 0, tokens = 0, guess = 0;
    uint64_t                                 bytes_read = 0, bytes_missed = 0, bytes_wanted = 0, bytes_told = 0;
    std::chrono::steady_clock::time_point    told;
    std::string                              failure;
    std::atomic<bool>                        has_failed = false;
    bool                                     closing    = false;
    std::vector<std::thread>                 readers;
};

}  // namespace stagemesh
