# The kernels alone, under bits.cpp. `.ci/long arm` builds this for two kinds of CPU.
cmake_minimum_required(VERSION 3.24)
project(bits LANGUAGES C CXX)

set(PROJECT_SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}/../..")
set(native "${PROJECT_SOURCE_DIR}/plugins/llama/native")
include("${native}/cmake/pins.cmake")
include("${native}/cmake/source.cmake")

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(BUILD_SHARED_LIBS OFF)
set(GGML_CPU OFF)
set(GGML_OPENMP OFF)
set(GGML_CCACHE OFF)
add_subdirectory("${LLAMA_SOURCE}/ggml" ggml EXCLUDE_FROM_ALL)

file(GLOB_RECURSE kernels "${native}/stage/kernels/*.cpp")
list(FILTER kernels EXCLUDE REGEX "/probe.cpp$")
add_executable(bits bits.cpp ${kernels})
target_include_directories(bits PRIVATE "${native}/stage/kernels" "${LLAMA_SOURCE}/ggml/src")
target_compile_features(bits PRIVATE cxx_std_17)
target_compile_options(bits PRIVATE -O3 -ffp-contract=off -Wall -Wextra -Wno-unused-function)
target_link_libraries(bits PRIVATE ggml -static)
