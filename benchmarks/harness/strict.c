// A ggml device that computes on the CPU, and is as strict as a card: see strict.py.
#define _GNU_SOURCE
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PROCESSES = 64, CARDS = 4, OFFLOAD_TOKENS = 32 };
enum { SOUND, WRONG, ABORT, HANG, UNLISTED };

// In a file that all processes map. Each locks the byte whose number is its place in `held`, so
// what it holds is free again however it ends.
typedef struct {
    int64_t capacity, context, fault, faulty_type, fault_at, graphs, shrink_at, shrink_to, peak, metal, buffers, held[PROCESSES];
} State;

typedef struct {
    struct ggml_backend_device      device;
    struct ggml_backend_buffer_type type;
    char                            name[16];
    State *                         state;
    int                             file, place;
} Card;

typedef struct {
    struct ggml_backend_reg reg;
    size_t                  count;
    Card                    cards[CARDS];
} Cards;

static struct flock byte_at(int place) {
    return (struct flock){ .l_type = F_WRLCK, .l_start = place, .l_len = 1 };
}

static int64_t used(const Card * card) {
    int64_t sum = 0;
    for (int place = 0; place < PROCESSES; place++) {
        struct flock lock = byte_at(place);
        if (card->state->held[place] && (place == card->place || (!fcntl(card->file, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK))) {
            sum += card->state->held[place];
        }
    }
    return sum;
}

static bool take(Card * card, int64_t bytes) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    flock(card->file, LOCK_EX);
    const int64_t after = used(card) + bytes;
    const bool    fits  = bytes <= 0 || after <= card->state->capacity;
    if (fits) {
        card->state->buffers += (bytes > 0) - (bytes < 0);
        card->state->held[card->place] += bytes;
        card->state->peak = MAX(card->state->peak, after);
    }
    flock(card->file, LOCK_UN);
    pthread_mutex_unlock(&mutex);
    return fits;
}

// As CUDA does, it gives the cause only to the log.
static void fail(const Card * card, const char * cause) {
    GGML_LOG_ERROR("Strict error: %s\n", cause);
    GGML_LOG_ERROR("  current device: %s\n", card->name + strlen("Strict"));
    GGML_ABORT("Strict error");
}

// A process pays for its context when it first touches the card.
static Card * entered(ggml_backend_dev_t device) {
    Card * card = device->context;
    for (int place = 0; card->place < 0; place++) {
        GGML_ASSERT(place < PROCESSES);
        struct flock lock = byte_at(place);
        flock(card->file, LOCK_EX);
        if (!fcntl(card->file, F_OFD_SETLK, &lock)) {
            card->state->held[card->place = place] = 0;
        }
        flock(card->file, LOCK_UN);
        if (card->place >= 0 && !take(card, card->state->context)) {
            fail(card, "out of memory");
        }
    }
    return card;
}

// A buffer is two spans. Tensors point into the first, which faults, and their bytes are in the
// second, which is the CPU's buffer in its `context`.
static size_t span(size_t size) { return GGML_PAD(size, (size_t) sysconf(_SC_PAGESIZE)); }
static size_t gap(ggml_backend_buffer_t buffer) { return buffer->iface.clear ? span(buffer->size) : 0; }  // a mapped one has one span
static char * bytes_of(ggml_backend_buffer_t buffer, const struct ggml_tensor * tensor) { return (char *) tensor->data + gap(buffer); }
static void * base_of(ggml_backend_buffer_t buffer) { return (char *) ggml_backend_buffer_get_base(buffer->context) - gap(buffer); }

static void free_buffer(ggml_backend_buffer_t buffer) {
    munmap(base_of(buffer), 2 * gap(buffer));
    ggml_backend_buffer_free(buffer->context);
    take(buffer->buft->device->context, -(int64_t) buffer->size);
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    memcpy(bytes_of(buffer, tensor) + offset, data, size);
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    memcpy(data, bytes_of(buffer, tensor) + offset, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    void * bytes = ggml_backend_buffer_get_base(buffer->context);
    if (value || madvise(bytes, buffer->size, MADV_DONTNEED)) {  // so that a large cache costs no RAM
        memset(bytes, value, buffer->size);
    }
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    Card * card = entered(type->device);
    if (!take(card, size)) {
        GGML_LOG_ERROR("%s: allocating %.2f MiB on %s failed: out of memory\n", __func__, size / 1048576.0, card->name);
        return NULL;
    }
    char * base = mmap(NULL, 2 * span(size), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    GGML_ASSERT(base != MAP_FAILED && !mprotect(base + span(size), span(size), PROT_READ | PROT_WRITE));
    const struct ggml_backend_buffer_i calls = {
        .free_buffer = free_buffer, .get_base = base_of, .set_tensor = set_tensor, .get_tensor = get_tensor, .clear = clear,
    };
    return ggml_backend_buffer_init(type, calls, ggml_backend_cpu_buffer_from_ptr(base + span(size), size), size);
}

static ggml_backend_buffer_t map(ggml_backend_dev_t device, void * data, size_t size, size_t largest) {
    Card *                             card  = entered(device);
    const struct ggml_backend_buffer_i calls = { .free_buffer = free_buffer, .get_base = base_of, .get_tensor = get_tensor };
    return take(card, size) ? ggml_backend_buffer_init(&card->type, calls, ggml_backend_cpu_buffer_from_ptr(data, size), size) : NULL;
}

// Attention asks for room for a copy of its cache in F16: CUDA's if that is quantized, and Metal's always,
// with one more for each list of cells.
static size_t room_for(ggml_backend_buffer_type_t type, const struct ggml_tensor * node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) {
        return ggml_nbytes(node);
    }
    const bool   metal  = ((Card *) type->device->context)->state->metal;
    const size_t copies = metal ? 1 + (node->src[5] ? node->src[5]->ne[1] : 0) : ggml_is_quantized(node->src[1]->type);
    return ggml_nbytes(node) + copies * sizeof(ggml_fp16_t) * (ggml_nelements(node->src[1]) + ggml_nelements(node->src[2]));
}

static bool does_nothing(const struct ggml_tensor * node) { return ggml_op_is_empty(node->op) || ggml_is_empty(node); }

static void spoil(const State * state, struct ggml_tensor * node) {
    const bool product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    if (product && (state->faulty_type < 0 || state->faulty_type == node->src[0]->type)) {
        for (int64_t i = 0; i < ggml_nelements(node); i += 8) {
            ((float *) node->data)[i] *= -1;
        }
    }
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph * graph) {
    Card *  card  = backend->device->context;
    State * state = card->state;
    if (__atomic_add_fetch(&state->graphs, 1, __ATOMIC_RELAXED) == state->shrink_at) {
        state->capacity = state->shrink_to;
    }
    const int64_t fault = state->graphs >= state->fault_at ? state->fault : SOUND;
    if (fault == ABORT) {
        fail(card, "no kernel image is available for execution on the device");
    }
    while (fault == HANG) {
        pause();
    }
    if (used(card) > state->capacity) {  // CUDA's kernels allocate as they run
        fail(card, "out of memory");
    }

    // The CPU is lent each node's tensors while it computes that node.
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor *node = graph->nodes[i], *lent[GGML_MAX_SRC + 1];
        ggml_backend_buffer_t own[GGML_MAX_SRC + 1];
        int                   count = 0;
        if (does_nothing(node)) {
            continue;
        }
        for (int n = -1; n < GGML_MAX_SRC; n++) {
            struct ggml_tensor * tensor = n < 0 ? node : node->src[n];
            bool                 seen   = !tensor || ggml_is_empty(tensor);
            for (int earlier = 0; earlier < count; earlier++) {
                seen |= lent[earlier] == tensor;
            }
            if (!seen) {
                if (!tensor->buffer || tensor->buffer->buft != &card->type) {
                    GGML_LOG_ERROR("%s uses %s, which is not on the card\n", node->name, tensor->name);
                    fail(card, "an illegal memory access was encountered");
                }
                own[count]     = tensor->buffer;
                lent[count++]  = tensor;
                tensor->data   = bytes_of(tensor->buffer, tensor);
                tensor->buffer = tensor->buffer->context;
            }
        }
        struct ggml_cgraph one = { .n_nodes = 1, .nodes = &node };
        GGML_ASSERT(ggml_backend_graph_compute(backend->context, &one) == GGML_STATUS_SUCCESS);
        if (fault == WRONG) {
            spoil(state, node);
        }
        while (count--) {
            lent[count]->buffer = own[count];
            lent[count]->data   = (char *) lent[count]->data - gap(own[count]);
        }
    }
    return GGML_STATUS_SUCCESS;
}

static ggml_backend_dev_t cpu(void) { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }
static const char * device_name(ggml_backend_dev_t device) { return ((Card *) device->context)->name; }
static const char * backend_name(ggml_backend_t backend) { return device_name(backend->device); }
static const char * type_name(ggml_backend_buffer_type_t type) { return device_name(type->device); }
static const char * description(ggml_backend_dev_t device) { return "Strict device"; }
static size_t alignment(ggml_backend_buffer_type_t type) { return ((Card *) type->device->context)->state->metal ? 32 : 128; }
static enum ggml_backend_dev_type kind(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) { return &((Card *) device->context)->type; }
static bool supports_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == buffer_type(device); }

static void free_backend(ggml_backend_t backend) {
    ggml_backend_free(backend->context);
    free(backend);
}

static ggml_backend_t start(ggml_backend_dev_t device, const char * parameters) {
    static ggml_guid guid = "a strict device";
    entered(device);
    ggml_backend_t backend = malloc(sizeof *backend), inner = ggml_backend_dev_init(cpu(), NULL);
    ((ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(cpu()->reg, "ggml_backend_set_n_threads"))(inner, 1);
    *backend = (struct ggml_backend){ &guid, { .get_name = backend_name, .free = free_backend, .graph_compute = compute }, device, inner };
    return backend;
}

static void memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    const Card * card = entered(device);
    *total            = card->state->capacity;
    *free             = MAX(card->state->capacity - used(card), 0);
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props * props) {
    *props = (struct ggml_backend_dev_props){ device_name(device), description(device), .type = kind(device) };
    props->caps.buffer_from_host_ptr = ((Card *) device->context)->state->metal;
    memory(device, &props->memory_free, &props->memory_total);
}

static bool supports(ggml_backend_dev_t device, const struct ggml_tensor * op) {
    const bool custom = op->op >= GGML_OP_MAP_CUSTOM1 && op->op <= GGML_OP_CUSTOM;
    return !custom && ggml_backend_dev_supports_op(cpu(), op);
}

static bool takes_over(ggml_backend_dev_t device, const struct ggml_tensor * op) {
    const bool by_token = op->op == GGML_OP_MUL_MAT_ID || op->op == GGML_OP_ROPE;
    return op->op != GGML_OP_GET_ROWS && (by_token ? op->ne[2] : op->op == GGML_OP_MUL_MAT ? op->ne[1] : ggml_nrows(op)) >= OFFLOAD_TOKENS;
}

static const char * family(ggml_backend_reg_t reg) { return "Strict"; }
static size_t count_cards(ggml_backend_reg_t reg) { return ((Cards *) reg)->count; }
static ggml_backend_dev_t card_at(ggml_backend_reg_t reg, size_t index) { return &((Cards *) reg)->cards[index].device; }

ggml_backend_reg_t ggml_backend_init(void) {
    Cards * all = calloc(1, sizeof *all);
    all->reg    = (struct ggml_backend_reg){ GGML_BACKEND_API_VERSION, { family, count_cards, card_at } };
    const char * visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) {
        return &all->reg;
    }
    for (char *paths = strdup(getenv("STRICT_CARDS")), *path; (path = strsep(&paths, ":")); all->count++) {
        GGML_ASSERT(all->count < CARDS);
        Card * card = &all->cards[all->count];
        snprintf(card->name, sizeof card->name, "Strict%zu", all->count);
        card->place = -1;
        card->file  = open(path, O_RDWR | O_CLOEXEC);
        card->state = mmap(NULL, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, card->file, 0);
        GGML_ASSERT(card->state != MAP_FAILED);
        if (card->state->fault == UNLISTED) {
            fail(card, "unknown error");
        }
        const struct ggml_backend_device_i calls = {
            .get_name = device_name, .get_description = description, .get_memory = memory, .get_type = kind,
            .get_props = properties, .init_backend = start, .get_buffer_type = buffer_type,
            .supports_op = supports, .supports_buft = supports_type, .offload_op = takes_over, .buffer_from_host_ptr = map,
        };
        card->device = (struct ggml_backend_device){ calls, &all->reg, card };
        card->type   = (struct ggml_backend_buffer_type){
            { .get_name = type_name, .alloc_buffer = allocate, .get_alignment = alignment, .get_alloc_size = room_for }, &card->device
        };
    }
    return &all->reg;
}
