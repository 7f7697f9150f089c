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

// The message for the exception that is being handled, in the C function of this name. One that was
// not written for people, such as `std::bad_alloc`, is told with its type and what was being done.
std::string explain_exception(const char * function);

// Runs the body of a C function. If it throws, the result is false or NULL.
template <typename Body>
auto guarded(Body body, const char * function = __builtin_FUNCTION()) noexcept -> decltype(body()) {
    try {
        set_error("");
        return body();
    } catch (...) {
        set_error(explain_exception(function));
    }
    return {};
}

}  // namespace stagemesh
