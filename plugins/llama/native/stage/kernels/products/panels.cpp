#include "panels.h"

#include <sys/mman.h>

#include <atomic>
#include <future>
#include <system_error>

#include "multiplication.h"

namespace stagemesh::kernels {

// Threads take the file's bytes in order, this many at a time, so a disk still reads ahead.
constexpr size_t chunk_bytes = 4 << 20;

static int64_t all_panels(const ggml_tensor * weights) {
    return count_matrices(weights) * count_panels(weights);
}

// The number of a panel's first row, both counted through all the matrices.
static int64_t first_row(const ggml_tensor * weights, int64_t panel) {
    return panel / count_panels(weights) * weights->ne[1] + panel % count_panels(weights) * panel_rows;
}

struct Chunk {
    const ggml_tensor * weights;
    int64_t first, end;  // panels

    char * start_of(int64_t panel) const { return (char *) weights->data + first_row(weights, panel) * weights->nb[1]; }

    void pack() const {
        const Product & product = *product_of(weights);
        const int64_t blocks = weights->ne[0] / product.block_size;
        for (int64_t panel = first; panel < end; panel++) {
            Lookahead ahead = { start_of(panel + 1), product.block_bytes * size_t(panel_rows) / product.pack_advances };
            product.pack(start_of(panel), weights->nb[1], first_row(weights, panel + 1) - first_row(weights, panel), blocks,
                         (char *) weights->extra + panel * panel_bytes(weights), ahead);
        }
    }
};

Panels::Panels(const std::vector<ggml_tensor *> & tensors, int threads, const Packed & packed) {
    const auto size_of = [](const ggml_tensor * weights) {
        return GGML_PAD(all_panels(weights) * panel_bytes(weights), cache_line);
    };
    size_t bytes = cache_line;
    for (const ggml_tensor * weights : tensors) {
        bytes += size_of(weights);
    }
    char * next = (char *) mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), "the weights do not fit in RAM");
    }
    memory = { next, [bytes](void * base) { munmap(base, bytes); } };
#ifdef MADV_HUGEPAGE
    madvise(next, bytes, MADV_HUGEPAGE);
#endif

    std::vector<Chunk> chunks;
    for (ggml_tensor * weights : tensors) {
        weights->extra = std::exchange(next, next + size_of(weights));
        for (int64_t first = 0, most = chunk_bytes / panel_bytes(weights) + 1; first < all_panels(weights); first += most) {
            chunks.push_back({ weights, first, std::min(first + most, all_panels(weights)) });
        }
    }
    std::atomic<size_t> taken = 0;
    std::vector<std::future<void>> workers(threads);
    for (auto & worker : workers) {
        worker = std::async(std::launch::async, [&] {
            for (size_t i; (i = taken++) < chunks.size();) {
                const Chunk & chunk = chunks[i];
                chunk.pack();
                packed(chunk.start_of(chunk.first), chunk.start_of(chunk.end) - chunk.start_of(chunk.first));
            }
        });
    }
    for (auto & worker : workers) {
        worker.get();
    }
}

}  // namespace stagemesh::kernels
