// A stage's side of its socket. Each frame flushes the CPU's caches, so here even a few lines of
// Python would add a tenth of a millisecond to every token.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

extern "C" {
#include "include/library.h"
#include "include/stage.h"
}

struct Header {
    uint32_t message, activations, kind;
};

static constexpr int PROGRESS = 2;

static void answer(FILE * out, const sm_output & reply, int kind) {
    const Header header = { uint32_t(strlen(reply.outcomes)), uint32_t(reply.activation_bytes), uint32_t(kind) };
    fwrite(&header, sizeof header, 1, out);
    fwrite(reply.outcomes, 1, header.message, out);
    fwrite(reply.activations, 1, header.activations, out);
    fflush(out);
}

void sm_stage_serve(sm_stage * stage, int socket, int alarm) {
    static char buffers[2][1 << 16];  // so that a narrow frame is one system call each way
    FILE *      in = fdopen(socket, "r"), *out = fdopen(socket, "w");
    setvbuf(in, buffers[0], _IOFBF, sizeof buffers[0]);
    setvbuf(out, buffers[1], _IOFBF, sizeof buffers[1]);

    FILE * const news = alarm >= 0 ? fdopen(alarm, "w") : out;
    sm_stage_on_progress(stage, [](void * to) { answer(static_cast<FILE *>(to), { "", "", 0 }, PROGRESS); }, news);

    std::vector<char> windows, activations;
    const auto        read = [&](std::vector<char> & part, size_t size) {
        part.resize(size);
        return fread(part.data(), 1, size, in) == size;
    };
    for (bool follows = alarm >= 0;;) {
        if (follows && sm_stage_await_leader(stage, socket)) {
            if (!(follows = sm_stage_follow(stage))) {
                answer(news, { sm_error(), "", 0 }, sm_stage_failure(stage));
            }
            continue;
        }
        Header header;
        if (!fread(&header, sizeof header, 1, in) || !read(windows, header.message) || !read(activations, header.activations)) {
            return;
        }
        const sm_output * output = sm_stage_run(stage, windows.data(), windows.size(), activations.data(), activations.size());
        answer(out, output ? *output : sm_output{ sm_error(), "", 0 }, output ? 0 : sm_stage_failure(stage));
    }
}
