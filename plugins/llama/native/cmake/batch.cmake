# Most of a C++ file's time goes to headers and their templates, which a batch compiles once.
#
# batch(TARGET NAME LEVEL FOLDER PATTERN...) has TARGET compile the files FOLDER/PATTERN.cpp as one, in
# that order and at that level of optimisation. Their static names must differ. CMake's own batches
# hold absolute paths, which no other checkout would find in ccache.
#
# Of a template's copies the linker keeps the first, so name a target's fastest batches first.
function(batch target name level folder)
  set(members "")
  foreach(pattern ${ARGN})
    file(GLOB found RELATIVE "${folder}" "${folder}/${pattern}.cpp")
    list(APPEND members ${found})
  endforeach()
  get_property(sources TARGET ${target} PROPERTY SOURCES)
  set(text "")
  foreach(member ${members})
    list(REMOVE_ITEM sources "${member}" "${folder}/${member}")
    string(APPEND text "#include \"${member}\"\n")
  endforeach()

  set(file "${CMAKE_BINARY_DIR}/batches/${name}.cpp")
  file(CONFIGURE OUTPUT "${file}" CONTENT "${text}")
  set_property(TARGET ${target} PROPERTY SOURCES ${sources} "${file}")
  # GCC would collect its garbage from 128 MB on, and finds little.
  set(options $<$<CONFIG:Release>:${level}> $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=500000>)
  set_source_files_properties("${file}" TARGET_DIRECTORY ${target} PROPERTIES
    INCLUDE_DIRECTORIES "${folder}" COMPILE_OPTIONS "${options}")
endfunction()
