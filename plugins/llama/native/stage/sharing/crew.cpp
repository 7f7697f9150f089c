#include "crew.h"

#include "llama-context.h"

#include <cstring>

namespace stagemesh {

static constexpr size_t MOST_BYTES_A_TOKEN = 256;

// A GPU's driver compiles kernels as it first meets them. So the frames with which a head warms up a
// stage get the minute that they get from a node that computes alone: see runtime/serving/warm_up.py.
static constexpr int WARM_UP_PASSES = 7, WARM_UP_SLOWNESS = 4;

Crew::Crew(const json & settings) :
    wires(settings), computing(wires.count), patience(wires.patience), checkpoints(settings.at("checkpoints")),
    slow_passes(settings.at("alike") ? 0 : WARM_UP_PASSES) {}

void Crew::begin() {
    start          = seconds_now();
    wires.waited   = 0;
    wires.patience = slow_passes > 0 ? WARM_UP_SLOWNESS * patience : patience;
    slow_passes -= slow_passes > 0;
}

void Crew::give(const std::vector<Window> & windows, std::string_view activations, int candidates, const llama_context & context) {
    begin();
    const llama_cparams & params = context.get_cparams();
    json                  order  = { { "shown", { params.embeddings_nextn, params.embeddings_nextn_masked } } };
    json &                listed = order["windows"] = json::array();
    for (const Window & each : windows) {
        listed.push_back({ each.slot, each.position, each.outputs, each.checkpoint, each.lag, each.tokens, each.tile, each.embed,
                           each.lengths });
    }
    order["adapters"]    = windows.empty() ? Mix() : windows.front().adapters;
    order["activations"] = activations.size();
    order["candidates"]  = candidates;
    std::string message;
    json::to_msgpack(order, message);
    for (int peer = 1; peer < wires.count; peer++) {
        wires.send(peer, message);
        if (!activations.empty()) {
            wires.send(peer, activations);
        }
    }
}

std::optional<Order> Crew::take(llama_context & context, size_t most) {
    const auto message = wires.receive_one(0, 1, MOST_BYTES_A_TOKEN * (context.n_batch() + 1));
    wires.check();
    if (!message) {
        return std::nullopt;
    }
    const json given = json::from_msgpack(*message);
    Order      order = { {}, {}, given.at("candidates").get<uint16_t>() };
    if (const size_t bytes = given.at("activations"); bytes > 0) {
        order.activations = wires.receive(0, bytes, std::min(bytes, most));
        wires.check();
    }
    for (const json & fields : given.at("windows")) {
        Window & each = order.windows.emplace_back();
        size_t   next = 0;
        const auto read = [&](auto &... members) { (fields.at(next++).get_to(members), ...); };
        read(each.slot, each.position, each.outputs, each.checkpoint, each.lag, each.tokens, each.tile, each.embed, each.lengths);
        given.at("adapters").get_to(each.adapters);
        if (each.checkpoint >= checkpoints || std::any_of(each.lengths.begin(), each.lengths.end(), [](int n) { return n <= 0; })) {
            throw std::runtime_error("the leader has sent a malformed window");
        }
    }
    // An attached drafter has the leader keep rows that would otherwise be left out.
    context.set_embeddings_nextn(given.at("shown").at(0), given.at("shown").at(1));
    begin();
    return order;
}

void Crew::finish() {
    double seconds = seconds_now() - start - wires.waited;
    if (!leads()) {
        wires.send(0, { reinterpret_cast<const char *>(&seconds), sizeof seconds });
    }
    computing[0] += seconds;
    for (int peer = 1; leads() && peer < wires.count; peer++) {
        if (const std::string_view told = wires.receive(peer, sizeof seconds, sizeof seconds); !told.empty()) {
            memcpy(&seconds, told.data(), sizeof seconds);
            computing[peer] += seconds > 0 && seconds < 1e6 ? seconds : 0;
        }
    }
    wires.check();
}

}  // namespace stagemesh
