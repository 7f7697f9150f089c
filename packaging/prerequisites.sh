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

# It never asks for a password, since nobody may be there to type one.
apt_get() {
  set -- env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
  [ "$(id -u)" = 0 ] || set -- sudo -n "$@"
  "$@" </dev/null >/dev/null
}

# Installs those of the Debian packages that are missing, and fails if any is left.
install_programs() (
  missing="" left=""
  for package; do
    dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q ' installed' ||
      missing="$missing $package"
  done
  [ -n "$missing" ] || return 0
  if ! command -v apt-get >/dev/null || ! apt_get --version 2>/dev/null; then
    echo "Without apt-get, and root or a sudo that needs no password, these are missing:$missing" >&2
    return 1
  fi
  echo "Installing with apt-get:$missing" >&2
  apt_get update || true # one source that is down need not be the one that has them
  for package in $missing; do
    apt_get install --no-install-recommends --no-remove "$package" || left="$left $package"
  done
  [ -z "$left" ] || { echo "apt-get could not install:$left" >&2 && return 1; }
)

# Installs the packages of those programs in tests/programs.txt that are not on the path.
install_test_programs() (
  while read -r package names; do
    [ "$package" != "#" ] || continue
    for name in $names; do
      ! PATH=$PATH:/usr/sbin:/sbin command -v "$name" >/dev/null || continue 2
    done
    set -- "$@" "$package"
  done <"$root/tests/programs.txt"
  install_programs "$@"
)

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
