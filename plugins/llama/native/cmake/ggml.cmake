# ggml is shared, so that it can load its backends at run time.

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # the variables below decide upstream's options
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON)
set(GGML_CPU_ALL_VARIANTS ${STAGEMESH_PORTABLE})
set(GGML_BLAS OFF)
set(GGML_CCACHE OFF)
set(GGML_LLAMAFILE ON)
set(GGML_CUDA_GRAPHS ON)
set(GGML_CUDA_NCCL OFF)
set(GIT_EXE OFF) # or ggml takes the enclosing checkout's commit for its own
set(GGML_BUILD_COMMIT ${pin_commit})
set(GGML_NATIVE OFF)
foreach(extension SSE42 AVX AVX2 BMI2 FMA F16C)
  set(GGML_${extension} OFF)
endforeach()
add_subdirectory("${LLAMA_SOURCE}/ggml" "${CMAKE_BINARY_DIR}/ggml" EXCLUDE_FROM_ALL)

if(TARGET ggml-cpu)
  # Upstream refuses GGML_NATIVE for a loadable backend, so ask the compiler directly.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_options(ggml-cpu PRIVATE -march=native)
  else()
    target_compile_options(ggml-cpu PRIVATE -mcpu=native)
  endif()
endif()

set_property(TARGET ggml PROPERTY PUBLIC_HEADER "")
get_target_property(ggml_backends ggml MANUALLY_ADDED_DEPENDENCIES)
install(TARGETS ggml ggml-base ${ggml_backends} LIBRARY ${wheel_folder})
