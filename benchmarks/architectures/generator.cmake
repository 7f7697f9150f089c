# Adds the generator to the project's own build, so that it links the same patched llama.cpp.
add_executable(generate-architectures EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/generate.cpp")
target_include_directories(generate-architectures PRIVATE "${CMAKE_BINARY_DIR}/llama.cpp")
target_compile_options(generate-architectures PRIVATE -O0 -w)
target_link_libraries(generate-architectures PRIVATE upstream)
