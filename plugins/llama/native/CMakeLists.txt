include(cmake/pins.cmake)
include(cmake/settings.cmake)

# Bazel builds llama.cpp in actions of their own, and imports its targets.
if(NOT TARGET llama-common)
  include(cmake/backend.cmake)
  include(cmake/source.cmake)
  include(cmake/ggml.cmake)
  include(cmake/llama.cmake)
endif()

file(GLOB_RECURSE own_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS stage/kernels/*.cpp)
add_library(stagemesh-llama SHARED ${own_sources})
# The kernels' bits must not depend on which products and sums a compiler would fuse.
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(stagemesh-llama PRIVATE . "${LLAMA_SOURCE}/src" "${LLAMA_SOURCE}/ggml/src")
target_compile_options(stagemesh-llama PRIVATE -Wall -Wextra -Wno-unused-function)
target_compile_definitions(stagemesh-llama PRIVATE LLAMA_COMMIT="${pin_commit}")
target_link_libraries(stagemesh-llama PRIVATE llama-common mtmd ${CMAKE_DL_LIBS})
if(NOT APPLE)
  # Another llama.cpp in the same process must not meet this one's symbols.
  target_link_options(stagemesh-llama PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endif()

install(TARGETS stagemesh-llama LIBRARY ${wheel_folder})
file(GLOB headers CONFIGURE_DEPENDS include/*.h)
install(FILES ${headers} ${wheel_folder})
install(FILES "${LLAMA_SOURCE}/LICENSE" RENAME LICENSE-llama.cpp ${wheel_folder})
install(FILES "${LLAMA_SOURCE}/licenses/LICENSE-jsonhpp" ${wheel_folder})
