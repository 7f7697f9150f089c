#include "experts.h"

#include "../kernels/kernels.h"
#include "ggml-impl.h"

namespace stagemesh {

using namespace std::chrono_literals;

// A disk reaches its speed with several large reads at once. stage/disks.py measures it in the same way.
static constexpr int READERS = 4;

// A read of a wrong guess holds up those that are needed, so guesses get readers as they prove right.
static constexpr double LEAST_HITS = 0.4, LEARNING = 0.1;

Experts::Tensor::Tensor(Experts & owner, ggml_tensor * weights, const std::string & path, const DirectFile::Runs & runs) :
    owner(owner), weights(weights), file(path, runs) {
    matrix_bytes = file.buffer_bytes(weights->nb[2]);
    sscanf(weights->name, "blk.%d.", &layer);
    entries.resize(weights->ne[2]);
    places.resize(entries.size());
    late.resize(entries.size());
    serve(weights);
}

void Experts::add(ggml_tensor * tensor, const std::string & path, const DirectFile::Runs & runs) {
    // Its addresses are not mapped, so any other reader would crash sooner than give a wrong token.
    void * const nothing = reinterpret_cast<void *>(DirectFile::BLOCK);
    const auto & buffer  = buffers.emplace_back(ggml_backend_cpu_buffer_from_ptr(nothing, ggml_nbytes(tensor)));
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer.get(), tensor, nothing);
    tensors.emplace_back(*this, tensor, path, runs);
}

void Experts::note(ggml_cgraph * graph) {
    const auto is_here = [&](const ggml_tensor * source) {
        const ggml_tensor * whole = source && source->view_src ? source->view_src : source;
        return whole && whole->data == reinterpret_cast<void *>(DirectFile::BLOCK) && whole->buffer &&
               ggml_backend_buffer_is_host(whole->buffer);
    };
    std::vector<std::pair<const ggml_tensor *, std::vector<Tensor *>>> layers;  // by their routing
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (node->op == GGML_OP_VIEW || std::none_of(node->src, node->src + GGML_MAX_SRC, is_here)) {
            continue;
        }
        Tensor * tensor = static_cast<Tensor *>(kernels::Supply::of(node));
        if (!tensor || !kernels::computes(node) || node->src[0]->nb[2] != tensor->weights->nb[2]) {
            throw std::runtime_error(std::string(node->name) + " needs its experts in memory. Use --no-experts-on-disk");
        }
        if (layers.empty() || layers.back().first != node->src[2]) {
            layers.push_back({ node->src[2], {} });
        }
        if (std::vector<Tensor *> & own = layers.back().second; std::find(own.begin(), own.end(), tensor) == own.end()) {
            own.push_back(tensor);
            tensor->router = shelves ? tensor->router : router_of(node);
        }
    }
    for (size_t i = 0; i < layers.size() && !shelves; i++) {
        const std::vector<Tensor *> & own = layers[i].second;
        for (auto each = own.begin(); each != own.end(); ++each) {
            (*each)->later.assign(each, own.end());
        }
        if (i > 0 && own[0]->router) {
            layers[i - 1].second[0]->next = own[0];
        }
    }
}

void Experts::start() {
    std::vector<Shelf *> all;
    size_t               bytes = 0;
    for (Tensor & tensor : tensors) {
        all.push_back(&tensor);
        bytes += ggml_nbytes(tensor.weights);
        if (tensor.later.empty()) {
            tensor.later = { &tensor };
        }
    }
    if (!all.empty()) {
        shelves.emplace(all, bytes - std::min(bytes, on_disk));
        std::generate_n(std::back_inserter(readers), READERS, [&] { return std::thread([this] { read(); }); });
    }
}

Experts::~Experts() {
    {
        const std::lock_guard lock(mutex);
        closing = true;
    }
    asked.notify_all();
    std::for_each(readers.begin(), readers.end(), std::mem_fn(&std::thread::join));
}

void Experts::Tensor::order(const ggml_tensor * op, const ggml_cpu_team & team) {
    if (team.ith == 0) {
        ask(op);
    }
    if (next && op->src[0]->view_offs == 0) {
        if (const auto likely = owner.guesser.guess(next->router, op, team); team.ith == 0) {
            owner.expect(*next, likely);
        }
    }
    team.barrier(team.pool);
}

void Experts::Tensor::ask(const ggml_tensor * op) {
    const std::vector<int32_t> last = last_tokens(op);
    std::unique_lock           lock(owner.mutex);
    const uint64_t             product = ++owner.products;
    if (owner.guessed_for == this) {
        owner.judge_guess(*this, last);
    }
    const auto each_wanted = [&](auto visit) {
        for (Tensor * tensor : later) {
            for (size_t matrix = 0; matrix < last.size(); matrix++) {
                if (last[matrix]) {
                    visit(*tensor, tensor->entries[matrix], matrix);
                }
            }
        }
    };
    each_wanted([&](Tensor & tensor, Entry & entry, int32_t matrix) {
        owner.bytes_wanted += &tensor == this ? op->src[0]->ne[1] * weights->nb[1] : 0;
        entry.wanted = product;
        entry.used   = owner.tokens + last[matrix];
    });
    owner.tokens += op->src[2]->ne[1];
    each_wanted([&](Tensor & tensor, Entry & entry, int32_t matrix) {
        while (!entry.place) {
            if (Shelves::place(tensor, entry, product, owner.guess) || Shelves::place(tensor, entry, product, 0)) {
                owner.bytes_missed += tensor.weights->nb[2];
                owner.enqueue(tensor, matrix);
            } else {
                owner.wait(lock, true);  // for a wrong guess, which has the last place
            }
        }
    });
    for (size_t matrix = 0; matrix < last.size(); matrix++) {
        if (last[matrix]) {
            places[matrix] = entries[matrix].place + file.lead(matrix * weights->nb[2]);
            late[matrix]   = entries[matrix].pending;
        }
    }
}

void Experts::Tensor::await(int32_t matrix, const ggml_cpu_team & team) {
    if (late[matrix]) {
        std::unique_lock lock(owner.mutex);
        while (entries[matrix].pending) {
            owner.wait(lock, team.ith == 0);
        }
    }
}

void Experts::wait(std::unique_lock<std::mutex> & lock, bool tell) {
    arrived.wait_for(lock, 1s);
    if (const auto now = std::chrono::steady_clock::now(); tell && bytes_read > bytes_told && now > told + 1s) {
        told       = now;
        bytes_told = bytes_read;
        lock.unlock();
        on_progress();
        lock.lock();
    }
}

void Experts::enqueue(Tensor & tensor, int32_t matrix) {
    tensor.entries[matrix].pending = true;
    needed.emplace_back(&tensor, matrix);
    asked.notify_one();
}

void Experts::expect(Tensor & first, const std::vector<int32_t> & likely) {
    const std::lock_guard lock(mutex);
    guess++;
    guessed_for = &first;
    guessed.clear();
    guesses.clear();
    for (const int32_t matrix : likely) {
        if (!first.entries[matrix].place) {
            guessed.push_back(matrix);
        }
        for (Tensor * tensor : first.later) {
            tensor->entries[matrix].guessed = guess;
            if (!tensor->entries[matrix].place && first.hits >= LEAST_HITS) {
                guesses.emplace_back(tensor, matrix);
            }
        }
    }
    if (!guesses.empty() && reading < READERS) {
        asked.notify_one();
    }
}

void Experts::judge_guess(Tensor & first, const std::vector<int32_t> & last) {
    if (!guessed.empty()) {
        const double right = std::count_if(guessed.begin(), guessed.end(), [&](int32_t matrix) { return last[matrix]; });
        first.hits += LEARNING * (right / guessed.size() - first.hits);
    }
    for (const int32_t matrix : guessed) {
        for (const Tensor * tensor : first.later) {
            bytes_missed += last[matrix] && tensor->entries[matrix].place ? tensor->weights->nb[2] : 0;
        }
    }
    guess++;
    guessed_for = nullptr;
    guesses.clear();
}

bool Experts::start_a_guess() {
    if (guesses.empty() || reading >= READERS * guessed_for->hits * guessed_for->hits) {
        return false;
    }
    const auto [tensor, matrix] = guesses.front();
    if (Shelf::Entry & entry = tensor->entries[matrix]; !entry.place) {
        if (!Shelves::place(*tensor, entry, products, guess)) {
            return false;
        }
        enqueue(*tensor, matrix);  // which wakes another reader, for the next
    }
    guesses.pop_front();
    return true;
}

void Experts::read() {
    std::unique_lock lock(mutex);
    while (!closing) {
        if (needed.empty()) {
            if (!start_a_guess()) {
                asked.wait(lock);
            }
            continue;
        }
        const auto [tensor, matrix] = needed.front();
        needed.pop_front();
        Shelf::Entry & entry = tensor->entries[matrix];
        const size_t   bytes = tensor->weights->nb[2];
        std::string    problem;
        reading++;
        lock.unlock();
        try {
            if (!has_failed) {
                tensor->file.read(matrix * bytes, bytes, entry.place);
            }
        } catch (const std::exception & error) {
            problem = error.what();
        }
        lock.lock();
        if (!problem.empty() && !has_failed) {
            failure    = problem;
            has_failed = true;
        }
        reading--;
        bytes_read += bytes;
        entry.pending = false;
        arrived.notify_all();
    }
}

void Experts::check() const {
    if (has_failed) {
        throw std::runtime_error("an expert could not be read from disk: " + failure);
    }
}

json Experts::report() const {
    const std::lock_guard lock(mutex);
    return { { "wanted", bytes_wanted }, { "missed", bytes_missed }, { "read", bytes_read } };
}

}  // namespace stagemesh
