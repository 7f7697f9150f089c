# shellcheck shell=bash
# A minimal Debian. Its script must run in namespaces of its own, for mounts and processes.
home=/home/user

# usage: make_debian FOLDER SUITE
make_debian() {
  debian=$1
  debootstrap --variant=minbase "$2" "$debian" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} | tail -n 1
  cp --dereference /etc/hosts /etc/resolv.conf "$debian/etc"
  mkdir "$debian$home"

  # Only the ways to reach an index and the hub go in: no folder of wheels, and no cache of models.
  settings=("HOME=$home" LANG=C.UTF-8)
  for name in $(compgen -e); do
    case $name in
      HF_HOME | HF_*_CACHE | HF_*_PATH) ;;
      HF_* | PIP_*INDEX_URL | PIP_*TIMEOUT | PIP_TRUSTED_HOST | *_proxy | *_PROXY)
        settings+=("$name=${!name}")
        ;;
      PIP_CERT | SSL_CERT_FILE | CURL_CA_BUNDLE | REQUESTS_CA_BUNDLE)
        install -D -m 644 "${!name}" "$debian/etc/certificates/$name"
        settings+=("$name=/etc/certificates/$name")
        ;;
    esac
  done
}

# usage: enter_debian PACKAGE...
enter_debian() {
  # Not chroot, inside which the kernel refuses the user namespaces that some tests make.
  mount --bind "$debian" "$debian"
  mount --rbind /dev "$debian/dev"
  mount --rbind /sys "$debian/sys"
  mount -t proc proc "$debian/proc"
  cd "$debian" || exit
  pivot_root . mnt
  hash -r
  umount --lazy /mnt
  as_root DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
  as_root useradd --home-dir "$home" user
  chown -R user: "$home"
}

as_root() { env -i "${settings[@]}" PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"; }
as_user() { as_root setpriv --reuid user --regid user --init-groups env PATH=/usr/bin:/bin "$@"; }
