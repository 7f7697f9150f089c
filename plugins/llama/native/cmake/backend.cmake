# Turns STAGEMESH_BACKEND, a name from pins.json such as vulkan or cuda-sm89, into ggml's options.

set(STAGEMESH_BACKEND auto CACHE STRING "The GPU backend to build beside the CPU's")
option(STAGEMESH_PORTABLE "Build for every CPU and GPU, not only for this machine's" OFF)

string(TOLOWER "${STAGEMESH_BACKEND}" wanted)
if(wanted MATCHES "^(auto)?$")
  set(wanted cpu)
  if(APPLE)
    set(wanted metal)
  endif()
endif()

set(GGML_METAL OFF) # upstream turns it on for every Mac
set(names "")
string(JSON count LENGTH "${pins}" backends)
math(EXPR last "${count} - 1")
foreach(row RANGE ${last})
  string(JSON backend MEMBER "${pins}" backends ${row})
  string(JSON library GET "${pins}" backends ${backend} ggml)
  string(JSON listed GET "${pins}" backends ${backend} architectures)
  string(REGEX MATCHALL "[a-z0-9]+" listed "${listed}")
  list(TRANSFORM listed PREPEND "${backend}-" OUTPUT_VARIABLE narrow_names)
  list(APPEND names ${backend} ${narrow_names})

  string(TOUPPER "GGML_${library}" switch)
  if(wanted STREQUAL backend)
    set(${switch} ON)
    set(architectures ${listed})
  elseif(wanted IN_LIST narrow_names)
    set(${switch} ON)
    string(REPLACE "${backend}-" "" architectures "${wanted}")
  endif()
endforeach()
if(NOT wanted IN_LIST names)
  list(JOIN names ", " names)
  message(FATAL_ERROR "STAGEMESH_BACKEND is '${STAGEMESH_BACKEND}'. Use auto or one of: ${names}.")
endif()

if(wanted STREQUAL cuda AND NOT STAGEMESH_PORTABLE)
  # Each architecture adds as much compiling again, so build only for the cards that are here.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  if(cards AND NOT failed)
    string(REPLACE "." "" architectures "${cards}")
    list(REMOVE_DUPLICATES architectures)
  endif()
endif()

if(GGML_CUDA)
  list(TRANSFORM architectures REPLACE "[a-z]*([0-9]+)" "\\1-real"
       OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
elseif(GGML_HIP)
  set(CMAKE_HIP_ARCHITECTURES ${architectures})
endif()
message(STATUS "stagemesh backend: ${wanted} ${architectures}")
