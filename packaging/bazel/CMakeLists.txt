# llama.cpp alone: one GPU backend if GPU names it, or else all that runs on the CPU.
cmake_minimum_required(VERSION 3.24)
project(stagemesh LANGUAGES C CXX)

set(LLAMA_SOURCE "${CMAKE_BINARY_DIR}/llama.cpp")
set(CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/../../plugins/llama/native/cmake")
include(settings)
include(batch)

if(GPU)
  string(TOUPPER "GGML_${GPU}" switch)
  set(${switch} ON)
  set(GGML_CPU OFF)
  set(STAGEMESH_PORTABLE OFF)
  include(ggml)
  add_custom_target(everything ALL DEPENDS ggml-${GPU})
  install(TARGETS ggml-${GPU} LIBRARY DESTINATION stagemesh_llama/lib COMPONENT part)
else()
  set(STAGEMESH_PORTABLE ON)
  include(ggml)
  include(llama)
  add_custom_target(everything ALL DEPENDS upstream)
  install(TARGETS ggml ggml-base ${ggml_backends}
          LIBRARY DESTINATION stagemesh_llama/lib COMPONENT part)

  # What our own library links against, left where the next action expects it.
  set(linked upstream ggml ggml-base)
  export(TARGETS ${linked} FILE imported.cmake)
  foreach(target ${linked})
    install(FILES $<TARGET_FILE:${target}> COMPONENT part
            DESTINATION $<PATH:RELATIVE_PATH,$<TARGET_FILE_DIR:${target}>,${CMAKE_BINARY_DIR}>)
  endforeach()
endif()
