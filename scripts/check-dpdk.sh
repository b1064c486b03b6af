#!/bin/bash
# check-dpdk.sh DIR: compiles the driver and the programs against the headers of the DPDK source
# tree in DIR, and checks that the tree exports every symbol that they import, under that name. The
# tree need not be built: the installed DPDK lends its configuration.
set -euo pipefail
export LC_ALL=C
dpdk=$(realpath "${1:?usage: check-dpdk.sh DIR}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/.."

IFS=.- read -r year month minor _ <"$dpdk/VERSION"
read -ra installed < <(pkg-config --cflags libdpdk)
cat >"$work/rte_build_config.h" <<END
$(cc "${installed[@]}" -M -xc /dev/null | grep -o '[^ ]*rte_build_config.h' |
  xargs grep -vE 'RTE_VER_(YEAR|MONTH|MINOR)')
#define RTE_VER_YEAR $year
#define RTE_VER_MONTH ${month#0}
#define RTE_VER_MINOR $minor
#define RTE_IOVA_IN_MBUF 1
#define RTE_PKTMBUF_HEADROOM 128
END

case $(uname -m) in aarch64) arch=arm ;; *) arch=x86 ;; esac
mapfile -t flags < <(printf '%s\n' "${installed[@]}" | grep -- ^-m)
for folder in "$work" "$dpdk"/{config,lib/eal/{.,linux,"$arch"}/include,drivers/bus/vdev,lib/*/}; do
  flags+=(-isystem "$folder")
done

# compile NAME FOLDER...: all their sources, as one unit.
compile() {
  find "${@:2}" -name '*.cpp' | sort | sed 's/.*/#include "&"/' |
    "${CXX:-c++}" -std=c++20 -Wall -Wextra -Werror -xc++ "${flags[@]}" -include rte_config.h \
      -I. -Iinclude -Iapp -Idrivers/net/ib -DALLOW_EXPERIMENTAL_API -DALLOW_INTERNAL_API \
      -DIBPMD_VERSION='"0"' -c -o "$work/$1.o" -
}
compile driver drivers
compile shell app/common app/shell
compile perf app/perf

# DPDK lists its exports in version.map up to 25.03, and in macros since.
exports() {
  find "$dpdk"/{lib,drivers} -name version.map -exec sed -n 's/^\s*\(\w*\);.*/\1/p' {} +
  find "$dpdk"/{lib,drivers} -name '*.c' -exec sed -nE \
    's/^RTE_EXPORT_\w*SYMBOL\((\w+).*/\1/p; s/^RTE_DEFAULT_SYMBOL\([^,]*,[^,]*, *(\w+).*/\1/p' {} +
}
# A function that a header leaves without C linkage shows here with its parameters.
nm --undefined-only --demangle --just-symbols "$work"/*.o |
  grep -E '^(_*rte_|per_lcore_|eth_|cmdline_)' | grep -v ^rte_pmd_ib_ | sort -u >"$work/imports"
if comm -23 "$work/imports" <(exports | sort -u) | grep .; then
  echo "DPDK $(<"$dpdk/VERSION") does not export those" >&2
  exit 1
fi
echo "ibpmd compiles against DPDK $(<"$dpdk/VERSION"), which exports all $(wc -l <"$work/imports")" \
  "symbols that it imports"
