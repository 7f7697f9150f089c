# shellcheck shell=bash
. packaging/bazel/enter.sh

cp -R /tmp/build/stagemesh_llama/lib plugins/llama/stagemesh_llama/
# A machine with no compiler has no OpenMP, and manylinux does not promise it.
cp /tmp/toolchain/lib/libgomp.so.1 plugins/llama/stagemesh_llama/lib
cp /tmp/toolchain/share/licenses/gcc-libs/RUNTIME.LIBRARY.EXCEPTION.gomp_copy plugins/llama/stagemesh_llama/lib/LICENSE-libgomp
find . -type f -exec chmod 644 {} +
export PYTHONPATH=/tmp/toolchain/site-packages SKBUILD_WHEEL_CMAKE=false SKBUILD_WHEEL_PLATLIB=true
python3 -c 'import sys, scikit_build_core.build as b; b.build_wheel(sys.argv[1])' "$OUT" >/dev/null
