include(cmake/pins.cmake)
include(cmake/settings.cmake)
include(cmake/batch.cmake)

# Bazel builds llama.cpp in actions of their own, and imports its targets.
if(NOT TARGET upstream)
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
# Like ggml's, a build for this machine has no products for better CPUs.
if(this_cpu AND NOT this_cpu MATCHES __AVX512BW__)
  set(best avx_vnni)
  set(above avx512 avx512_vnni)
  if(NOT this_cpu MATCHES __AVXVNNI__)
    set(best avx2)
    list(APPEND above avx_vnni)
  endif()
  list(TRANSFORM above REPLACE ".+" "stage/kernels/products/\\0.cpp")
  set_property(SOURCE ${above} PROPERTY COMPILE_DEFINITIONS ABOVE_BEST_ISA)
  set_property(SOURCE stage/kernels/isa.cpp PROPERTY COMPILE_DEFINITIONS BEST_ISA=${best})
endif()
target_include_directories(stagemesh-llama PRIVATE . "${LLAMA_SOURCE}/src" "${LLAMA_SOURCE}/ggml/src")
target_compile_options(stagemesh-llama PRIVATE -Wall -Wextra -Wno-unused-function)
target_compile_definitions(stagemesh-llama PRIVATE LLAMA_COMMIT="${pin_commit}")
# Whole, so that the linker takes its batches in their order.
target_link_libraries(stagemesh-llama PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,upstream> ${CMAKE_DL_LIBS})
if(NOT APPLE)
  # Another llama.cpp in the same process must not meet this one's symbols.
  target_link_options(stagemesh-llama PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endif()

# A file that is not named here is compiled alone, at -O3. Name it if it includes JSON or llama.cpp's
# internals, whose headers take seconds.
set(here "${CMAKE_CURRENT_SOURCE_DIR}")
batch(stagemesh-llama own-frames -O3 "${here}"
  grammar/thinking stage/attached stage/chain stage/graphs stage/outcomes stage/pooling stage/rotation stage/sampler stage/stage)
batch(stagemesh-llama own-states -O2 "${here}/stage"
  activations adapters caches cut journal levels recurrence shortcuts slot state tally watched_files weights)
batch(stagemesh-llama own-shares -O3 "${here}/stage/sharing"
  crew divider division gather pattern rewriting rules share shrinking wires)
batch(stagemesh-llama own-experts -O3 "${here}/stage/experts" direct experts routing shelves)
batch(stagemesh-llama own-text -O2 "${here}"
  grammar/constraint grammar/format grammar/llguidance text/chat text/tokenizer text/using_grammars text/wordpiece)
batch(stagemesh-llama own-opening -O1 "${here}"
  fetch/quantize library stage/devices stage/index stage/options stage/self_test stage/side_files stage/survey
  stage/upstream_logits vision/projector)

install(TARGETS stagemesh-llama LIBRARY ${wheel_folder})
file(GLOB headers CONFIGURE_DEPENDS include/*.h)
install(FILES ${headers} ${wheel_folder})
install(FILES "${LLAMA_SOURCE}/LICENSE" RENAME LICENSE-llama.cpp ${wheel_folder})
install(FILES "${LLAMA_SOURCE}/licenses/LICENSE-jsonhpp" ${wheel_folder})
