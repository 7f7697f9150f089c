# Turns STAGEMESH_BACKEND, a name from pins.json such as vulkan or cuda-sm89, into ggml's options.
# A CUDA name may have any architectures from Maxwell on, as in cuda-sm86-sm100.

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
    string(JSON ptx ERROR_VARIABLE none GET "${pins}" backends ${backend} ptx)
    set(known ON)
  elseif(wanted IN_LIST narrow_names OR
         (library STREQUAL cuda AND wanted MATCHES "^${backend}(-sm([5-9]|1[0-9])[0-9])+$"))
    set(${switch} ON)
    string(REPLACE "-" ";" architectures "${wanted}")
    list(POP_FRONT architectures)
    set(known ON)
  endif()
endforeach()
if(NOT known)
  list(JOIN names ", " names)
  message(FATAL_ERROR "STAGEMESH_BACKEND is '${STAGEMESH_BACKEND}'. Use auto or one of: ${names}.")
endif()

if(wanted MATCHES "^cuda[0-9]*$" AND NOT STAGEMESH_PORTABLE)
  # Each architecture adds as much compiling again, so build only for the cards that are here.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  if(cards AND NOT failed)
    string(REPLACE "." "" architectures "${cards}")
    list(REMOVE_DUPLICATES architectures)
    set(ptx "")
  endif()
endif()

if(GGML_CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(impossible "")
  foreach(architecture ${architectures})
    string(REGEX MATCH "[0-9]+" number ${architecture})
    if((number LESS 75 AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13) OR
       (number GREATER_EQUAL 100 AND CUDAToolkit_VERSION VERSION_LESS 12.8) OR
       (number EQUAL 121 AND CUDAToolkit_VERSION VERSION_LESS 12.9))
      list(APPEND impossible ${architecture})
    endif()
  endforeach()
  if(impossible)
    set(problem "CUDA ${CUDAToolkit_VERSION} cannot build for ${impossible}. CUDA 12.9 can.")
    if(NOT ptx) # these cards were named, or are in this machine
      message(FATAL_ERROR "${problem}")
    endif()
    message(WARNING "${problem}")
    list(REMOVE_ITEM architectures ${impossible})
  endif()
  list(TRANSFORM architectures REPLACE "[a-z]*([0-9]+)" "\\1-real"
       OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  if(ptx) # the driver compiles this for any newer card
    string(REGEX REPLACE "sm(.+)" "\\1-virtual" ptx ${ptx})
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${ptx})
  endif()
elseif(GGML_HIP)
  set(CMAKE_HIP_ARCHITECTURES ${architectures})
endif()
message(STATUS "stagemesh backend: ${wanted} ${architectures}")
