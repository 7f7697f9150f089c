option(STAGEMESH_PORTABLE "Build every CPU variant, and pick one at run time" OFF)

include(cmake/source.cmake)

find_program(CCACHE ccache)
if(CCACHE)
  foreach(language C CXX CUDA HIP)
    set(CMAKE_${language}_COMPILER_LAUNCHER
        "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${CMAKE_BINARY_DIR}" "${CCACHE}")
  endforeach()
endif()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON) # a wheel cannot hold symbolic links
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # the variables below decide upstream's options

# ggml is shared, so that it can load its backends at run time.
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON)
set(GGML_CPU_ALL_VARIANTS ${STAGEMESH_PORTABLE})
set(GGML_CCACHE OFF)
set(GGML_LLAMAFILE ON)
set(GGML_CUDA_GRAPHS ON)
set(GGML_BUILD_COMMIT ${pin_commit})
set(GGML_NATIVE OFF)
foreach(extension SSE42 AVX AVX2 BMI2 FMA F16C)
  set(GGML_${extension} OFF)
endforeach()
add_subdirectory("${LLAMA_SOURCE}/ggml" "${CMAKE_BINARY_DIR}/ggml" EXCLUDE_FROM_ALL)
if(NOT STAGEMESH_PORTABLE)
  # Upstream refuses GGML_NATIVE for a loadable backend, so ask the compiler directly.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_options(ggml-cpu PRIVATE -march=native)
  else()
    target_compile_options(ggml-cpu PRIVATE -mcpu=native)
  endif()
endif()

# llama and common are linked into our library, which uses their internals.
set(BUILD_SHARED_LIBS OFF)
set(LLAMA_BUILD_COMMON ON)
set(LLAMA_BUILD_COMMIT ${pin_commit})
set(LLAMA_BUILD_NUMBER 0)
foreach(feature OPENSSL BUILD_UI USE_PREBUILT_UI SUBPROCESS ALL_WARNINGS)
  set(LLAMA_${feature} OFF)
endforeach()
add_subdirectory("${LLAMA_SOURCE}" "${CMAKE_BINARY_DIR}/llama" EXCLUDE_FROM_ALL)

# Upstream's command line and downloader are slow to compile, and unused.
get_target_property(sources llama-common SOURCES)
list(FILTER sources EXCLUDE REGEX "^(arg|console|debug|download|hf-cache|preset|subproc)\\.cpp$")
get_target_property(links llama-common LINK_LIBRARIES)
list(FILTER links EXCLUDE REGEX httplib)
set_target_properties(llama-common PROPERTIES
  SOURCES "${sources}" LINK_LIBRARIES "${links}" INTERFACE_LINK_LIBRARIES "${links}")

file(GLOB own_sources CONFIGURE_DEPENDS *.cpp kernels/*.cpp)
add_library(stagemesh-llama SHARED ${own_sources})
target_include_directories(stagemesh-llama PRIVATE . "${LLAMA_SOURCE}/src" "${LLAMA_SOURCE}/ggml/src")
target_compile_options(stagemesh-llama PRIVATE -Wall -Wextra -Wno-unused-function)
target_compile_definitions(stagemesh-llama PRIVATE LLAMA_COMMIT="${pin_commit}")
target_link_libraries(stagemesh-llama PRIVATE llama-common)
if(NOT APPLE)
  # Another llama.cpp in the same process must not meet this one's symbols.
  target_link_options(stagemesh-llama PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endif()

get_target_property(ggml_backends ggml MANUALLY_ADDED_DEPENDENCIES)
set(destination DESTINATION stagemesh_llama/lib COMPONENT stagemesh)
install(TARGETS stagemesh-llama ggml ggml-base ${ggml_backends} LIBRARY ${destination})
file(GLOB headers CONFIGURE_DEPENDS include/*.h)
install(FILES ${headers} ${destination})
install(FILES "${LLAMA_SOURCE}/LICENSE" RENAME LICENSE-llama.cpp ${destination})
install(FILES "${LLAMA_SOURCE}/licenses/LICENSE-jsonhpp" ${destination})
