# shellcheck shell=bash
# Lays out an action's private /tmp: the toolchain, the sources, and the earlier steps' outputs.

OUT=$PWD/$OUT
mkdir /tmp/toolchain /tmp/source /tmp/build
for archive in $TOOLCHAINS; do tar --extract --touch --no-same-owner -f "$archive" -C /tmp/toolchain; done
for part in $PARTS; do cp -RL --no-preserve=mode "$part/." /tmp/build; done
[ ! -d external/llama ] || cp -RL external/llama /tmp/build/llama.cpp
find . -mindepth 1 -maxdepth 1 ! -name external ! -name bazel-out -exec cp -RL {} /tmp/source \;
cd /tmp/source || exit

# conda's gcc writes its own folder into each library's search path.
sed -i -E 's/-rpath [^ }]+//' /tmp/toolchain/lib/gcc/*/*/specs

export PATH=/tmp/toolchain/bin:/usr/bin:/bin
export CC=x86_64-conda-linux-gnu-gcc CXX=x86_64-conda-linux-gnu-g++
export CUDACXX=/tmp/toolchain/bin/nvcc CUDAHOSTCXX=/tmp/toolchain/bin/$CXX
export CUDAFLAGS=--objdir-as-tempdir # or the names of temporary files reach the objects
# A host's libstdc++ may be older than this compiler's.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_TYPE=Release CMAKE_PREFIX_PATH=/tmp/toolchain
export SOURCE_DATE_EPOCH=315532800 # the first moment that a zip file can hold

export CCACHE_DIR=/var/tmp/stagemesh-ccache
if [ -w "$CCACHE_DIR" ]; then # only under --config=ccache
  export CMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache CCACHE_COMPILERCHECK=content
  export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime CCACHE_MAXSIZE=10G
fi

# CCACHE=OFF drops the launcher that rewrites paths: that would change __FILE__, and so the bytes.
build() {
  cmake -B /tmp/build -DCCACHE=OFF -DCMAKE_DISABLE_FIND_PACKAGE_Git=ON -Wno-unused-cli \
    --log-level=ERROR "$@"
  cmake --build /tmp/build -- --quiet
}
