#include "ggml-cpp.h"
#include "support.h"

extern "C" {
#include "include/model.h"
}

using namespace stagemesh;

const char * sm_index(const char * paths, const char * header_path) {
    return guarded([&] {
        const gguf_context_ptr merged(gguf_init_empty());
        json                   tensors = json::array();
        for (const std::string path : json::parse(paths)) {
            ggml_context *         described = nullptr;
            const gguf_context_ptr file(gguf_init_from_file(path.c_str(), { true, &described }));
            if (!file) {
                throw std::runtime_error(with_logged_errors(path + " is damaged or cut short"));
            }
            const ggml_context_ptr owner(described);
            if (gguf_get_n_kv(merged.get()) == 0) {
                gguf_set_kv(merged.get(), file.get());
            }
            for (int64_t i = 0; i < gguf_get_n_tensors(file.get()); i++) {
                const char * name = gguf_get_tensor_name(file.get(), i);
                if (gguf_find_tensor(merged.get(), name) >= 0) {
                    throw std::runtime_error(path + " repeats " + name + ", which an earlier part holds");
                }
                gguf_add_tensor(merged.get(), ggml_get_tensor(described, name));
                tensors.push_back({
                    { "name", name },
                    { "path", path },
                    { "offset", gguf_get_data_offset(file.get()) + gguf_get_tensor_offset(file.get(), i) },
                    { "size", gguf_get_tensor_size(file.get(), i) },
                });
            }
        }
        for (const char * key : { "split.no", "split.count", "split.tensors.count", GGUF_KEY_GENERAL_ALIGNMENT }) {
            gguf_remove_key(merged.get(), key);
        }
        if (!gguf_write_to_file(merged.get(), header_path, true)) {
            throw std::runtime_error(with_logged_errors(std::string("cannot write ") + header_path));
        }
        return reply_json(tensors);
    });
}
