// What every function of the C interface needs: errors and strings that outlive the call.
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <exception>
#include <string>

namespace stagemesh {

using json = nlohmann::ordered_json;

void set_error(const std::string & message);

// `what`, followed by the errors that llama.cpp has logged on this thread during this call.
std::string with_logged_errors(const std::string & what);

// Keeps the text until this thread's next call.
const char * reply(std::string text);

inline const char * reply_json(const json & value) {
    return reply(value.dump(-1, ' ', false, json::error_handler_t::replace));
}

// Runs the body of a C function. If it throws, the result is false or NULL.
template <typename Body> auto guarded(Body body) noexcept -> decltype(body()) {
    try {
        set_error("");
        return body();
    } catch (const std::exception & error) {
        set_error(error.what());
    } catch (...) {
        set_error("unknown error");
    }
    return {};
}

}  // namespace stagemesh
