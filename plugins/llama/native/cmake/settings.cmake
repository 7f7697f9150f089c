# What every target shares: the compiler cache, and libraries that find each other in one folder.

find_program(CCACHE ccache)
if(CCACHE)
  # ccache makes paths under this folder relative, so that every checkout shares its entries.
  set(base "${CMAKE_BINARY_DIR}")
  cmake_path(IS_PREFIX CMAKE_SOURCE_DIR "${base}" inside_checkout)
  if(inside_checkout)
    set(base "${CMAKE_SOURCE_DIR}")
  endif()
  foreach(language C CXX CUDA HIP)
    set(CMAKE_${language}_COMPILER_LAUNCHER
        "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${base}" "${CCACHE}")
  endforeach()
endif()

# A batch takes over a gigabyte, and Ninja would start two more compilers than there are cores.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
math(EXPR jobs "(${megabytes} + 750) / 1500")
if(jobs GREATER cores)
  set(jobs ${cores})
endif()
if(jobs GREATER 0)
  set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})
  set(CMAKE_JOB_POOL_COMPILE compilers)
endif()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON) # a wheel cannot hold symbolic links
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
list(PREPEND CMAKE_INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
set(wheel_folder DESTINATION stagemesh_llama/lib COMPONENT stagemesh)
