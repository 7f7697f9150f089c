# Adds llama.cpp's own grammars to the project's build, as a library for compare_grammars.py.
add_library(their-grammars MODULE EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/theirs.cpp")
set_target_properties(their-grammars PROPERTIES PREFIX "" SUFFIX .so POSITION_INDEPENDENT_CODE ON)
target_link_libraries(their-grammars PRIVATE llama-common)
