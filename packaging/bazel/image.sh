# shellcheck shell=bash
# Lays out an image's layers, from the one that changes least, and packs them. No distribution is
# under them: glibc comes from conda's sysroot.
inputs=$PWD
. packaging/bazel/enter.sh

prefix=opt/stagemesh
site=$prefix/lib/python3.11/site-packages
layers=()
begin() {
  layers+=("/tmp/layers/${#layers[@]}")
  mkdir -p "${layers[-1]}/$prefix"
  cd "${layers[-1]}" || exit
}
unzip_wheels() { for wheel in "$@"; do python3 -m zipfile --extract "$wheel" $site; done; }

wheels=()
for file in $RUNTIMES; do
  if [[ $file = *.whl ]]; then
    wheels+=("$inputs/$file")
    continue
  fi
  begin
  tar --extract --no-same-owner -f "$inputs/$file" -C $prefix
  if [ ${#layers[@]} = 1 ]; then
    mkdir lib64
    cp -P $prefix/x86_64-conda-linux-gnu/sysroot/lib64/{ld-*,lib{c,dl,m,mvec,pthread,resolv,rt,util}.so.*} lib64
  fi
  find $prefix \( -name '*.a' -o -name __pycache__ \) -prune -exec rm -r {} +
  rm -rf $prefix/{x86_64-conda*,include,man,site-packages,share/{doc,info,man}}
done

begin
unzip_wheels "${wheels[@]}"

begin
unzip_wheels /tmp/build/*.whl
install -D -m 755 -t $prefix/bin /tmp/source/packaging/oci/bin/*
mkdir -p etc tmp var/{lib,cache}/stagemesh
echo "stagemesh:x:65532:65532::/var/lib/stagemesh:" >etc/passwd
echo "stagemesh:x:65532:" >etc/group

# The node cannot write bytecode there, and would compile its modules at every start.
for layer in "${layers[@]}"; do
  PYTHONHASHSEED=0 python3 -m compileall -q -x '/(tests?|lib2to3)/' -s "$layer" -p / \
    --invalidation-mode unchecked-hash "$layer/$prefix"
done
python3 /tmp/source/packaging/oci/archive.py "$OUT/stagemesh-$1.tar" "$1" "${layers[@]}"
