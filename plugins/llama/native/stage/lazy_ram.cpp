#include "lazy_ram.h"

#include "ggml-backend-impl.h"

#include <sys/mman.h>

#include <cstring>

namespace stagemesh {

static void * zero_pages(void * at, size_t size) {
    void * base = mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
#ifdef MADV_HUGEPAGE
    if (base != MAP_FAILED) {  // a fault for every 4 KB can take a twentieth of a token's time
        madvise(base, size, MADV_HUGEPAGE);
    }
#endif
    return base;
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t, size_t size) {
    void * base = zero_pages(nullptr, size);
    if (base == MAP_FAILED) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(base, size);
    buffer->buft                 = ggml_backend_cpu_buffer_type();
    buffer->iface.free_buffer    = [](ggml_backend_buffer_t own) { munmap(own->context, own->size); };
    buffer->iface.clear          = [](ggml_backend_buffer_t own, uint8_t value) {
        if (value != 0 || zero_pages(own->context, own->size) == MAP_FAILED) {
            memset(own->context, value, own->size);
        }
    };
    return buffer;
}

ggml_backend_dev_t lazy_ram() {
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type made = *ggml_backend_cpu_buffer_type();
        made.iface.alloc_buffer       = allocate;
        return made;
    }();
    static ggml_backend_device device = [] {
        ggml_backend_device made   = *ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        made.iface.get_buffer_type = [](ggml_backend_dev_t) { return &type; };
        return made;
    }();
    return &device;
}

}  // namespace stagemesh
