# Reads pins.json into `pins`, and its llama.cpp entry into pin_commit, pin_sha256 and so on.

set(pins_file "${PROJECT_SOURCE_DIR}/pins.json")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pins_file}")
file(READ "${pins_file}" pins)
foreach(key commit package version archive sha256 folder)
  string(JSON pin_${key} GET "${pins}" "llama.cpp" ${key})
endforeach()
