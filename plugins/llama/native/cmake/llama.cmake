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
