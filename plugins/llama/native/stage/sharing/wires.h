// The connections from one process of a shared stage to the others.
//
// A message is its length, then its bytes under AEGIS-256. Each direction has a key of its own, and
// counts its messages for their nonces, so none can be changed, dropped or played again.
#pragma once

#include "support.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

namespace stagemesh {

struct PeerLost : std::runtime_error {
    PeerLost(const std::string & what, int silent) : std::runtime_error(what), silent(silent) {}

    int silent;  // the rank of a peer that has stopped sending, or -1 if a connection has ended
};

// Messages pass in the middle of a graph, where nothing may be thrown. So a failure is kept for
// `check`, and until then messages are neither sent nor received.
class Wires {
  public:
    explicit Wires(const json & crew);
    ~Wires();

    const int rank, count;
    double    patience;    // seconds for which a peer may be silent
    double    waited = 0;  // seconds in `receive`

    std::atomic<double> usual_wait = 0;  // for the others' shares of a narrow frame: the median, in seconds

    // It does not wait for the peer.
    void send(int peer, std::string_view message);

    // Tells every peer that this node is getting on, if slowly, so that it is not taken for silent.
    void reassure();

    // Is called when a peer has done so.
    std::function<void()> on_reassured = [] {};

    // Empty after a failure. It lasts until the next is received.
    std::string_view receive(int peer, size_t least, size_t most);

    // The same, but it gives nothing if the peer has only reassured it.
    std::optional<std::string_view> receive_one(int peer, size_t least, size_t most);

    // Waits, for as long as it takes, until the peer has sent something or `other` can be read. True for the peer.
    bool await(int peer, int other) const;

    // How much longer than `usual_wait` one exchange has taken.
    void learn_wait(double seconds);

    const PeerLost * lost() const { return failure ? &*failure : nullptr; }

    void check() const;

  private:
    using Key = std::array<unsigned char, 32>;

    struct Peer {
        int                           socket = -1;
        Key                           sending, receiving;
        uint64_t                      sent = 0, received = 0;
        std::deque<std::vector<char>> backlog;      // what the socket had no room for
        size_t                        drained = 0;  // of the first of those
    };

    void send(int peer, uint32_t header, std::string_view message);
    bool read(int peer, char * data, size_t bytes);
    void drain();
    void fail(int peer, const std::string & what, bool silent = false);

    std::vector<Peer>       peers;
    std::vector<char>       outgoing, incoming;
    std::optional<PeerLost> failure;

    int (*seal)(void *, void *, const void *, unsigned long long, const void *, unsigned long long, const void *, const void *,
                const void *);
    int (*open)(void *, void *, void *, const void *, unsigned long long, const void *, unsigned long long, const void *,
                const void *);

    std::mutex              mutex;  // for the backlogs
    std::condition_variable behind;
    bool                    closing = false;
    std::thread             drainer;
};

double seconds_now();

}  // namespace stagemesh
