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

void sm_stage_serve(sm_stage * stage, int socket) {
    struct {
        uint32_t message, activations, failed;
    } header;
    static char buffers[2][1 << 16];  // so that a narrow frame is one system call each way
    FILE *      in = fdopen(socket, "r"), *out = fdopen(socket, "w");
    setvbuf(in, buffers[0], _IOFBF, sizeof buffers[0]);
    setvbuf(out, buffers[1], _IOFBF, sizeof buffers[1]);

    std::vector<char> windows, activations;
    const auto        read = [&](std::vector<char> & part, size_t size) {
        part.resize(size);
        return fread(part.data(), 1, size, in) == size;
    };
    while (fread(&header, sizeof header, 1, in) && read(windows, header.message) &&
           read(activations, header.activations)) {
        const sm_output * output = sm_stage_run(stage, windows.data(), windows.size(), activations.data(), activations.size());
        const sm_output   reply  = output ? *output : sm_output{ sm_error(), "", 0 };
        header                   = { uint32_t(strlen(reply.outcomes)), uint32_t(reply.activation_bytes), !output };
        fwrite(&header, sizeof header, 1, out);
        fwrite(reply.outcomes, 1, header.message, out);
        fwrite(reply.activations, 1, header.activations, out);
        fflush(out);
    }
}
