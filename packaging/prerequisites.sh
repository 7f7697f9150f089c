# shellcheck shell=sh
# What ./run, ./test and the CI scripts need before Python can take over. $root is the checkout.
: "${root:?}"

fail() {
  echo "$*" >&2
  exit 2
}

require_build_tools() {
  for tool in "${CXX:-c++}" patch; do
    command -v "${tool%% *}" >/dev/null ||
      fail "Building needs $tool. On Debian or Ubuntu: apt-get install g++ patch"
  done
}

make_venv() {
  "$1/bin/python" -c "import pip" 2>/dev/null && return
  python=${PYTHON:-python3}
  "$python" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null ||
    fail "stagemesh needs Python 3.11 or newer, which $python is not. Name one in PYTHON."
  "$python" -m venv --clear "$1" ||
    fail "$python could not create $1. On Debian or Ubuntu: apt-get install python3-venv"
}

# Runs the locked version of tox on this checkout.
tox() {
  make_venv "$root/.tox/tox"
  "$root/.tox/tox/bin/python" -m pip install --quiet --constraint "$root/requirements.lock" tox &&
    "$root/.tox/tox/bin/python" -m tox run --conf "$root/tox.ini" "$@"
}
