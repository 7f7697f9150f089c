#include "wires.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <cstring>

namespace stagemesh {

static constexpr size_t TAG = 32;

// In place of a length, before a message with no bytes.
static constexpr uint32_t REASSURANCE = UINT32_MAX;

// A thread that sleeps takes as long to wake as a LAN takes to answer. This outlasts the head's time between frames.
static constexpr double SPIN_SECONDS = 0.003;

// What a peer may send while this node still computes.
static constexpr int RECEIVE_BUFFER = 3 << 20;

double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static std::array<uint64_t, 4> nonce_of(uint64_t number) {
    return { number };
}

static bool would_block() {
    return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
}

// The bytes that it took. A connection that has ended takes them all: reading tells of that.
static size_t offer(int socket, const char * data, size_t bytes) {
    const ssize_t taken = ::send(socket, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    return taken >= 0 ? taken : would_block() ? 0 : bytes;
}

Wires::Wires(const json & crew) :
    rank(crew.at("rank")), count(crew.at("wires").size()), patience(crew.at("patience")), peers(count),
    seal(reinterpret_cast<decltype(seal)>(crew.at("seal").get<uintptr_t>())),
    open(reinterpret_cast<decltype(open)>(crew.at("open").get<uintptr_t>())) {
    for (int i = 0; i < count; i++) {
        if (const json & wire = crew.at("wires")[i]; i != rank) {
            peers[i].socket    = wire.at(0);
            peers[i].sending   = wire.at(1);
            peers[i].receiving = wire.at(2);
            fcntl(peers[i].socket, F_SETFL, fcntl(peers[i].socket, F_GETFL) | O_NONBLOCK);  // macOS ignores MSG_DONTWAIT in a send
#ifdef __linux__
            // SO_RCVBUF is capped at 200 kB. A high mark grows the buffer as far as TCP's own tuning would, for good.
            for (const int mark : { RECEIVE_BUFFER, 1 }) {
                setsockopt(peers[i].socket, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
            }
#else
            setsockopt(peers[i].socket, SOL_SOCKET, SO_RCVBUF, &RECEIVE_BUFFER, sizeof RECEIVE_BUFFER);
#endif
        }
    }
    drainer = std::thread([this] { drain(); });
}

Wires::~Wires() {
    {
        const std::lock_guard lock(mutex);
        closing = true;
    }
    behind.notify_one();
    drainer.join();
}

void Wires::send(int to, std::string_view message) {
    send(to, message.size(), message);
}

void Wires::reassure() {
    for (int peer = 0; peer < count; peer++) {
        if (peer != rank) {
            send(peer, REASSURANCE, "");
        }
    }
}

void Wires::send(int to, uint32_t header, std::string_view message) {
    if (failure) {
        return;
    }
    Peer &         peer   = peers[to];
    const uint32_t length = message.size();
    const size_t   bytes  = sizeof length + length + TAG;
    outgoing.resize(std::max(outgoing.size(), bytes));
    memcpy(outgoing.data(), &header, sizeof header);
    seal(outgoing.data() + sizeof length, nullptr, message.data(), length, nullptr, 0, nullptr, nonce_of(peer.sent++).data(),
         peer.sending.data());

    const std::lock_guard lock(mutex);
    if (const size_t taken = peer.backlog.empty() ? offer(peer.socket, outgoing.data(), bytes) : 0; taken < bytes) {
        peer.backlog.emplace_back(outgoing.data() + taken, outgoing.data() + bytes);
        behind.notify_one();
    }
}

// Keeps the links busy while the graph's threads compute.
void Wires::drain() {
    std::unique_lock lock(mutex);
    while (!closing) {
        std::vector<pollfd> full;
        for (Peer & peer : peers) {
            while (!peer.backlog.empty()) {
                const std::vector<char> & first = peer.backlog.front();
                peer.drained += offer(peer.socket, first.data() + peer.drained, first.size() - peer.drained);
                if (peer.drained < first.size()) {
                    full.push_back({ peer.socket, POLLOUT, 0 });
                    break;
                }
                peer.backlog.pop_front();
                peer.drained = 0;
            }
        }
        if (full.empty()) {
            behind.wait(lock);
        } else {
            lock.unlock();
            poll(full.data(), full.size(), /* until it looks at the other peers again, in ms = */ 2);
            lock.lock();
        }
    }
}

void Wires::fail(int peer, const std::string & what, bool silent) {
    failure.emplace("node " + std::to_string(peer + 1) + " of the stage " + what, silent ? peer : -1);
}

bool Wires::read(int from, char * data, size_t bytes) {
    pollfd wanted = { peers[from].socket, POLLIN, 0 };
    for (double heard = seconds_now(); bytes > 0 && !failure;) {
        const ssize_t got = recv(wanted.fd, data, bytes, MSG_DONTWAIT);
        if (got > 0) {
            data += got;
            bytes -= got;
            heard = seconds_now();
        } else if (got == 0 || !would_block()) {
            fail(from, got == 0 ? "has closed its connection" : std::string("is out of reach: ") + strerror(errno));
        } else if (const double silence = seconds_now() - heard; silence < SPIN_SECONDS) {
            std::this_thread::yield();
        } else if (silence < patience) {
            poll(&wanted, 1, 1 + 1000 * (patience - silence));
        } else {
            fail(from, "has been silent for " + std::to_string(int(patience)) + " s", true);
        }
    }
    return !failure;
}

std::string_view Wires::receive(int from, size_t least, size_t most) {
    while (true) {
        if (const auto message = receive_one(from, least, most)) {
            return *message;
        }
        on_reassured();
    }
}

std::optional<std::string_view> Wires::receive_one(int from, size_t least, size_t most) {
    const double start     = seconds_now();
    uint32_t     length    = 0;
    const bool   reassured = read(from, reinterpret_cast<char *>(&length), sizeof length) && length == REASSURANCE;
    if (reassured) {
        length = 0;
    } else if (!failure && (length < least || length > most)) {
        fail(from, "sent " + std::to_string(length) + " bytes where " + std::to_string(most) + " were due");
    }
    if (!failure) {
        incoming.resize(std::max(incoming.size(), length + TAG));
        read(from, incoming.data(), length + TAG);
    }
    waited += seconds_now() - start;
    Peer & peer = peers[from];
    if (!failure && open(incoming.data(), nullptr, nullptr, incoming.data(), length + TAG, nullptr, 0,
                         nonce_of(peer.received++).data(), peer.receiving.data()) != 0) {
        fail(from, "sent a message that was changed on its way");
    }
    if (reassured && !failure) {
        return std::nullopt;
    }
    return failure ? std::string_view() : std::string_view(incoming.data(), length);
}

bool Wires::await(int from, int other) const {
    pollfd       wanted[] = { { peers[from].socket, POLLIN, 0 }, { other, POLLIN, 0 } };
    const double start    = seconds_now();
    while (poll(wanted, 2, seconds_now() - start < SPIN_SECONDS ? 0 : -1) <= 0) {
        std::this_thread::yield();
    }
    return wanted[0].revents;
}

void Wires::learn_wait(double seconds) {
    constexpr double STEP = 4e-6, READING = 15e-6, MOST = 1e-3;  // a message that is there takes some time to read
    usual_wait = std::clamp(usual_wait + (seconds > READING * (count - 1) ? STEP : -STEP), 0.0, MOST);
}

void Wires::check() const {
    if (failure) {
        throw *failure;
    }
}

}  // namespace stagemesh
