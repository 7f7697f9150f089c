# ggml is shared, so that it can load its backends at run time.

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # the variables below decide upstream's options
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON)
set(GGML_CPU_ALL_VARIANTS ${STAGEMESH_PORTABLE})
set(GGML_ALL_WARNINGS OFF)
set(GGML_BLAS OFF)
set(GGML_CCACHE OFF)
set(GGML_LLAMAFILE ON)
set(GGML_CUDA_GRAPHS ON)
set(GGML_CUDA_NCCL OFF)
set(GGML_CUDA_COMPRESSION_MODE default) # no driver before 550 reads what `size` writes
set(GIT_EXE OFF) # or ggml takes the enclosing checkout's commit for its own
set(GGML_BUILD_COMMIT ${pin_commit})
set(GGML_NATIVE OFF)
foreach(extension SSE42 AVX AVX2 BMI2 FMA F16C)
  set(GGML_${extension} OFF)
endforeach()
add_subdirectory("${LLAMA_SOURCE}/ggml" "${CMAKE_BINARY_DIR}/ggml" EXCLUDE_FROM_ALL)

# Upstream's own tensor parallelism and training, which we never run, and the reading of headers.
batch(ggml-base ggml-files -O1 "${LLAMA_SOURCE}/ggml/src" gguf)
batch(ggml-base ggml-cold -O0 "${LLAMA_SOURCE}/ggml/src" ggml-backend-meta ggml-opt)

if(TARGET ggml-cuda)
  target_compile_options(ggml-cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
endif()

if(TARGET ggml-cpu AND NOT CMAKE_CROSSCOMPILING)
  # Upstream refuses GGML_NATIVE for a loadable backend, so ask the compiler directly.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_options(ggml-cpu PRIVATE -march=native)
    execute_process(COMMAND "${CMAKE_C_COMPILER}" -march=native -dM -E -x c /dev/null OUTPUT_VARIABLE this_cpu)
  else()
    target_compile_options(ggml-cpu PRIVATE -mcpu=native)
  endif()
endif()

set_property(TARGET ggml PROPERTY PUBLIC_HEADER "")
get_target_property(ggml_backends ggml MANUALLY_ADDED_DEPENDENCIES)
install(TARGETS ggml ggml-base ${ggml_backends} LIBRARY ${wheel_folder})
