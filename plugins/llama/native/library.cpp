#include "support.h"

#include "common.h"
#include "stage/kernels/kernels.h"
#include "llama.h"
#include "log.h"
#include "mtmd.h"

#include <cxxabi.h>

#include <map>
#include <memory>
#include <system_error>

extern "C" {
#include "include/library.h"
}

namespace stagemesh {

static thread_local std::string last_error, logged_errors, last_reply;

void set_error(const std::string & message) {
    last_error = message;
    logged_errors.clear();
}

std::string with_logged_errors(const std::string & what) {
    return logged_errors.empty() ? what : what + ": " + logged_errors.substr(0, logged_errors.find('\n'));
}

static std::string activity(const std::string & function) {
    static const std::map<std::string, std::string> known = {
        { "sm_chat_open", "applying the chat template" },
        { "sm_chat_read", "parsing the answer" },
        { "sm_device_speed", "timing a device" },
        { "sm_device_test", "testing a device" },
        { "sm_index", "reading the model's header" },
        { "sm_projector_encode", "encoding an image" },
        { "sm_projector_lay_out", "scaling an image" },
        { "sm_projector_open", "loading the projector" },
        { "sm_quantize", "quantizing the model" },
        { "sm_stage_measure", "measuring the stage" },
        { "sm_stage_open", "loading the stage" },
        { "sm_stage_run", "computing a frame" },
        { "sm_survey", "building the model's graph" },
        { "sm_tokenize", "tokenizing" },
        { "sm_tokenizer_load", "loading the tokenizer" },
    };
    const auto found = known.find(function);
    return found == known.end() ? "in " + function : "while " + found->second;
}

// llama.cpp tells of a failed allocation only in its log: first the device, and then the purpose.
static std::string failed_allocation() {
    std::string found;
    for (const std::string & line : string_split<std::string>(logged_errors, '\n')) {
        for (const char * sign : { "failed to allocate", "bad_alloc", "out of memory", "Cannot allocate memory", "OutOfMemory" }) {
            if (line.find(sign) != std::string::npos) {
                found += (found.empty() ? "" : ";") + line.substr(line.find(": ") + 1);
                break;
            }
        }
    }
    return found;
}

std::string explain_exception(const char * function) {
    const char *                                  mangled = abi::__cxa_current_exception_type()->name();
    const std::unique_ptr<char, decltype(&free)> readable(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), free);
    const std::string                             type = readable ? readable.get() : mangled;
    const std::string                             no_memory = "llama.cpp ran out of memory " + activity(function);
    std::string                                   detail;
    try {
        throw;
    } catch (const std::system_error & error) {
        return error.code() == std::errc::not_enough_memory ? no_memory + ": " + error.what() : error.what();
    } catch (const std::runtime_error & error) {
        const std::string allocation = failed_allocation();
        return allocation.empty() ? error.what() : no_memory + ":" + allocation;
    } catch (const std::invalid_argument & error) {
        return error.what();
    } catch (const std::bad_alloc &) {
        return no_memory;
    } catch (const std::exception & error) {
        if (type == "jinja::raised_exception" || type == "jinja::rethrown_exception") {
            return error.what();  // a template's own words
        }
        detail = error.what() == std::string(std::exception().what()) ? "" : std::string(": ") + error.what();
    } catch (...) {
    }
    return with_logged_errors("llama.cpp failed " + activity(function) + " (" + type + ")" + detail);
}

const char * reply(std::string text) {
    last_reply = std::move(text);
    return last_reply.c_str();
}

// llama.cpp's log can quote prompts, so it is printed only on request.
static void on_log(ggml_log_level level, const char * text, void *) {
    static const bool verbose = getenv("STAGEMESH_LLAMA_LOG") != nullptr;
    if (level == GGML_LOG_LEVEL_ERROR) {
        logged_errors += text;
    }
    if (verbose) {
        fputs(text, stderr);
    }
}

// A GPU's backend aborts with no cause, having logged it. The node reads this last line.
static void on_abort(const char * message) {
    std::string line = logged_errors + message;
    string_replace_all(line, "\n  ", ", ");
    string_replace_all(line, "\n", "; ");
    fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace stagemesh

using namespace stagemesh;

const char * sm_error() {
    return last_error.c_str();
}

bool sm_init(const char * folder) {
    return guarded([&] {
        llama_log_set(on_log, nullptr);
        ggml_set_abort_callback(on_abort);
        mtmd_log_set(on_log, nullptr);
        common_log_set_verbosity_thold(-1);
        ggml_backend_load_all_from_path(folder);
        if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
            throw std::runtime_error(with_logged_errors("no CPU backend loads on this machine"));
        }
        llama_backend_init();
        kernels::install(true);
        return true;
    });
}

const char * sm_commit() {
    return LLAMA_COMMIT;
}

bool sm_use_kernels(bool on) {
    return guarded([&] {
        kernels::install(on);
        return true;
    });
}
