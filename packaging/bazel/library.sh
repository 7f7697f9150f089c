# shellcheck shell=bash
. packaging/bazel/enter.sh

echo "find_package(Threads REQUIRED)" >>/tmp/build/imported.cmake
build -S . -DCMAKE_PROJECT_INCLUDE=/tmp/build/imported.cmake -DLLAMA_SOURCE=/tmp/build/llama.cpp
cmake --install /tmp/build --component stagemesh --prefix "$OUT" >/dev/null
