# Adds our chain of samplers and llama.cpp's to the project's build, as a library for compare_samplers.py.
set(ours "${CMAKE_CURRENT_LIST_DIR}/../../plugins/llama/native")
add_library(both-samplers MODULE EXCLUDE_FROM_ALL
  "${CMAKE_CURRENT_LIST_DIR}/both.cpp" "${ours}/stage/chain.cpp" "${ours}/stage/draw.cpp")
set_target_properties(both-samplers PROPERTIES PREFIX "" SUFFIX .so POSITION_INDEPENDENT_CODE ON)
target_compile_features(both-samplers PRIVATE cxx_std_17)
target_include_directories(both-samplers PRIVATE "${ours}")
target_link_libraries(both-samplers PRIVATE llama-common)
