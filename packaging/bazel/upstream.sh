# shellcheck shell=bash
. packaging/bazel/enter.sh

build -S packaging/bazel "$@"
cmake --install /tmp/build --component part --prefix "$OUT" >/dev/null
find /tmp/build -maxdepth 1 -name imported.cmake -exec cp {} "$OUT" \;
