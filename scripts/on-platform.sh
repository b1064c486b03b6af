#!/bin/bash
# on-platform.sh PLATFORM COMMAND...: runs a command of this checkout in a Debian root of its own.
# PLATFORM is a release of Debian, or arm64 for a cross build on the host's release. A root is made
# on first use, from the host's mirror, and every checkout shares it.
set -euo pipefail

scripts=$(dirname "$(realpath "$0")")
source_dir=${scripts%/*}
# shellcheck source=scripts/host-apt.sh
source "$scripts/host-apt.sh"

platform=${1:?usage: on-platform.sh PLATFORM COMMAND...}
roots=${IBPMD_ROOTS:-/var/cache/ibpmd}
root=$roots/$platform
passed=(CC CXX IBPMD_BUILD_DIR IBPMD_MESON_OPTIONS IBPMD_ROOTS IBPMD_SDK_DIR IBPMD_TEST_LOG
  MESON_TESTTHREADS PYTEST_ADDOPTS QEMU_PAGESIZE TERM http_proxy https_proxy no_proxy)

make_root() {
  local release=$platform architectures log
  architectures=$(dpkg --print-architecture)
  if [[ $platform == arm64 ]]; then
    release=$(host_release)
    architectures+=,arm64
  fi
  "$scripts/install-packages.sh" roots >/dev/null
  echo "Making a root of Debian $release in $root" >&2
  # Under another name until it is whole. mmdebstrap unmounts what it mounted, however it ends.
  rm -rf --one-file-system "$root.new"
  # shellcheck disable=SC2046  # Without a Debian mirror on the host, mmdebstrap uses its own.
  log=$(mmdebstrap --variant=apt --include=ccache,mount --architectures="$architectures" \
    --skip=check/qemu --dpkgopt=force-unsafe-io --aptopt="$(host_apt_options)" \
    "$release" "$root.new" $(host_mirror) 2>&1 </dev/null) || {
    echo "$log" >&2
    return 1
  }
  mv "$root.new" "$root"
}

# share PATH [OPTION]: shows a folder or file of the host in the root, under the same name.
share() {
  if [[ -d $1 ]]; then mkdir -p "$root$1"; else touch "$root$1"; fi
  mount --rbind "$1" "$root$1"
}

# pivot_root and not chroot, because tests make namespaces of their own.
enter_root() {
  local path
  # No package may start a service: the root sees the host's devices and network.
  printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
  chmod +x "$root/usr/sbin/policy-rc.d"
  mount --bind "$root" "$root"
  mount -t tmpfs -o mode=755 tmpfs "$root/run"
  for path in /dev /proc /sys /etc/hosts /etc/resolv.conf "$source_dir" "$@"; do
    if [[ -e $path ]]; then share "$path"; fi
  done
  pivot_root "$root" "$root/mnt"
  cd "$source_dir"
  hash -r
  umount --lazy /mnt
}

if ((EUID != 0)); then
  echo "A root is made and entered as root, so this goes through sudo." >&2
  exec sudo --preserve-env="$(IFS=, && echo "${passed[*]}")" "$0" "$@"
fi
if [[ ${IBPMD_UNSHARED:-} != "$$" ]]; then
  mkdir -p "$roots"
  IBPMD_UNSHARED=$$ exec unshare --mount "$0" "$@"
fi

{ flock 9 && { [[ -d $root ]] || make_root; }; } 9>"$root.lock"

compiler=${CXX:+-${CXX##*[ /]}}
IBPMD_BUILD_DIR=$(realpath -m "${IBPMD_BUILD_DIR:-$source_dir/build}-$platform$compiler")
IBPMD_SDK_DIR=${IBPMD_SDK_DIR:+$(realpath -m "$IBPMD_SDK_DIR")}
IBPMD_MESON_OPTIONS="-Dwerror=true -Dunity=on -Dunity_size=64 ${IBPMD_MESON_OPTIONS:-}"
mkdir -p "$IBPMD_BUILD_DIR"
trap 'chown -R --reference="$source_dir" "$IBPMD_BUILD_DIR"' EXIT

environment=(PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 PYTHONDONTWRITEBYTECODE=1
  CCACHE_BASEDIR="$source_dir" CCACHE_NOHASHDIR=1)
for name in "${passed[@]}"; do
  if [[ ${!name:-} ]]; then environment+=("$name=${!name}"); fi
done
enter_root "$IBPMD_BUILD_DIR" "$IBPMD_SDK_DIR"
env -i "${environment[@]}" "${@:2}"
