# Puts the pinned llama.cpp, with patches/ applied, at LLAMA_SOURCE.
#
# The source is the copy inside a PyPI source archive, so it arrives through whichever index pip
# is configured for. It is unpacked in the build folder, where ccache sees the same relative paths
# from any checkout.

set(STAGEMESH_LLAMA_ARCHIVE "$ENV{STAGEMESH_LLAMA_ARCHIVE}" CACHE FILEPATH
    "A local copy of the archive that pins.json names, to build without a network")

function(download_archive folder)
  message(STATUS "Downloading llama.cpp ${pin_commit}")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(wanted "${CMAKE_BINARY_DIR}/llama-requirement.txt")
  file(WRITE "${wanted}" "${pin_package}==${pin_version} --hash=sha256:${pin_sha256}\n")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --no-build-isolation
            --no-binary ${pin_package} --requirement "${wanted}" --dest "${folder}"
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(unpack_and_patch archive patches)
  file(SHA256 "${archive}" found)
  if(NOT found STREQUAL pin_sha256)
    message(FATAL_ERROR "${archive} has SHA-256 ${found}, not ${pin_sha256}. Delete it and retry.")
  endif()
  list(TRANSFORM parts PREPEND "${pin_folder}/")
  set(scratch "${CMAKE_BINARY_DIR}/unpacking")
  file(REMOVE_RECURSE "${scratch}" "${LLAMA_SOURCE}")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${scratch}" PATTERNS ${parts} TOUCH)
  file(RENAME "${scratch}/${pin_folder}" "${LLAMA_SOURCE}")
  find_program(PATCH patch REQUIRED)
  foreach(patch ${patches})
    execute_process(COMMAND "${PATCH}" --silent -p1 --input "${patch}"
                    WORKING_DIRECTORY "${LLAMA_SOURCE}" COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endfunction()

set(LLAMA_SOURCE "${CMAKE_BINARY_DIR}/llama.cpp")
file(GLOB patches CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/patches/*.patch")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches})

set(parts CMakeLists.txt LICENSE licenses cmake common ggml include src tools/mtmd vendor
          tests/test-llama-archs.cpp)
set(state "${pin_sha256}${parts}")
string(SHA256 state "${state}")
foreach(patch ${patches})
  file(SHA256 "${patch}" digest)
  string(SHA256 state "${state}${digest}")
endforeach()

if(NOT EXISTS "${LLAMA_SOURCE}/${state}.stamp")
  set(archive "${STAGEMESH_LLAMA_ARCHIVE}")
  if(NOT archive)
    set(downloads "$ENV{HOME}/.cache/stagemesh-build")
    if(DEFINED ENV{XDG_CACHE_HOME})
      set(downloads "$ENV{XDG_CACHE_HOME}/stagemesh-build")
    endif()
    set(archive "${downloads}/${pin_archive}")
    if(NOT EXISTS "${archive}")
      download_archive("${downloads}")
    endif()
  endif()
  unpack_and_patch("${archive}" "${patches}")
  file(TOUCH "${LLAMA_SOURCE}/${state}.stamp")
endif()
