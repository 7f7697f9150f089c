# llama, common and mtmd are linked into our library, which uses their internals.
set(BUILD_SHARED_LIBS OFF)
set(LLAMA_BUILD_COMMON ON)
set(LLAMA_BUILD_MTMD ON)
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

# So are mtmd's helpers, which decode files and drive a context of their own.
get_target_property(sources mtmd SOURCES)
list(FILTER sources EXCLUDE REGEX "^mtmd-helper")
get_target_property(links mtmd LINK_LIBRARIES)
list(FILTER links EXCLUDE REGEX "^vendor::")
set_target_properties(mtmd PROPERTIES
  SOURCES "${sources}" LINK_LIBRARIES "${links}" INTERFACE_LINK_LIBRARIES "${links}")

# Upstream compiles its models in batches, which CMake writes with absolute paths that no other
# build folder shares in ccache. So write the same batches with relative ones.
function(batch_models target folder name)
  file(GLOB models RELATIVE "${CMAKE_BINARY_DIR}" "${LLAMA_SOURCE}/${folder}/models/*.cpp")
  list(TRANSFORM models REPLACE ".+" "#include \"\\0\"\n")
  list(LENGTH models count)
  math(EXPR last "${count} - 1")
  get_target_property(sources ${target} SOURCES)
  get_target_property(size ${target} UNITY_BUILD_BATCH_SIZE)
  list(FILTER sources EXCLUDE REGEX "(^|/src/)models/[^/]+$")
  foreach(first RANGE 0 ${last} ${size})
    list(SUBLIST models ${first} ${size} batch)
    string(CONCAT batch ${batch})
    file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/${name}-${first}.cpp" CONTENT "${batch}")
    list(APPEND sources "${CMAKE_BINARY_DIR}/${name}-${first}.cpp")
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${sources}" UNITY_BUILD OFF)
endfunction()
batch_models(llama src models)
batch_models(mtmd tools/mtmd projectors)
