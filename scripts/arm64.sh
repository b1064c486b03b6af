#!/bin/bash
# arm64.sh demo|test|build [ARGUMENTS]: cross-builds for arm64 and runs the result under qemu-user. It is
# for the root that `./run on arm64` enters. The tests are the GoogleTest programs, and it builds
# only what the chosen ones need. `build` stops before it would run them.
set -euo pipefail
cd "$(dirname "$0")/.."

build=${IBPMD_BUILD_DIR:?run this as ./run on arm64}
triplet=aarch64-linux-gnu
programs=/opt/arm64
export PKG_CONFIG=$triplet-pkg-config

# dpdk-testpmd and stdbuf, from packages that cannot be installed beside the root's own tools.
unpack_programs() (
  local package
  [[ ! -d $programs ]] || exit 0
  mkdir -p "$programs.new"
  cd "$programs.new"
  apt-get download -qq -o APT::Sandbox::User=root coreutils:arm64 dpdk:arm64 dpdk-dev:arm64
  for package in ./*.deb; do dpkg-deb -x "$package" files; done
  find files -type f \( -name dpdk-testpmd -o -name '*stdbuf' -o -name libstdbuf.so \) \
    -exec mv -t . {} +
  rm -r files ./*.deb
  mv "$programs.new" "$programs"
)

# The programs start each other, so the kernel itself must hand them to QEMU. Unless the host has
# arranged that, it is arranged in a user namespace, which leaves the host alone.
emulated() {
  local arm64_program='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
  local mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
  export QEMU_CPU=neoverse-n1 # The default has pointer authentication, which is slow to emulate.
  if /lib/ld-linux-aarch64.so.1 --version &>/dev/null; then exec "$@"; fi
  # shellcheck disable=SC2016  # The inner shell expands these.
  exec unshare --map-root-user --mount bash -c '
    if ! mount -t binfmt_misc none /mnt; then
      echo "Before Linux 6.7, the host must run arm64 programs: install qemu-user-static." >&2
      exit 1
    fi
    printf %s "$0" >/mnt/register && exec "$@"' \
    ":arm64:M::$arm64_program:$mask:$(command -v qemu-aarch64-static):" "$@"
}

scripts/install-packages.sh arm64 >/dev/null
read -ra options <<<"${IBPMD_MESON_OPTIONS:-}"
again=()
[[ -f $build/build.ninja ]] && again=(--reconfigure)
log=$(meson setup "${again[@]}" "$build" --cross-file scripts/arm64.ini "${options[@]}" 2>&1) || {
  echo "$log" >&2
  exit 1
}

case $1 in
  demo)
    meson compile -C "$build" rte_net_ib:shared_library ibpmd-sim >&2
    unpack_programs
    export PATH=$build/app/sim:$programs:$PATH LD_LIBRARY_PATH=$build/drivers/net/ib
    emulated scripts/demo.sh
    ;;
  test | build)
    mapfile -t targets < <(python3 scripts/list_tests.py "$build" targets "${@:2}")
    mapfile -t tests < <(python3 scripts/list_tests.py "$build" names "${@:2}")
    ((${#tests[@]})) || exit
    ninja -C "$build" -j "$(nproc)" "${targets[@]}" >&2
    [[ $1 == test ]] || exit 0
    emulated python3 scripts/run_tests.py "$build" --timeout-multiplier 4 "${tests[@]}"
    ;;
esac
