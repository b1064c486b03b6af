#!/bin/sh
# compile-against-dpdk.sh DIR: compile the driver, without linking, against the headers of the
# DPDK source tree in DIR. That tree need not be built: the installed DPDK lends its configuration.
# shellcheck disable=SC2086 # The lists of flags are meant to be split.
set -eu
dpdk=$(realpath "${1:?usage: compile-against-dpdk.sh DIR}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/../.."

IFS=.- read -r year month minor _ <"$dpdk/VERSION"
installed=$(pkg-config --cflags libdpdk)
cat >"$work/rte_build_config.h" <<END
$(echo | cc $installed -M -xc - | grep -o '[^ ]*rte_build_config.h' | xargs grep -vE 'RTE_VER_(YEAR|MONTH|MINOR)')
#define RTE_VER_YEAR $year
#define RTE_VER_MONTH ${month#0}
#define RTE_VER_MINOR $minor
#define RTE_IOVA_IN_MBUF 1
#define RTE_PKTMBUF_HEADROOM 128
END

case $(uname -m) in aarch64) arch=arm ;; *) arch=x86 ;; esac
flags=$(echo "$installed" | grep -o -- '-march=[^ ]*')
for folder in "$work" "$dpdk/config" "$dpdk/lib/eal/include" "$dpdk/lib/eal/linux/include" \
    "$dpdk/lib/eal/$arch/include" "$dpdk/drivers/bus/vdev" "$dpdk"/lib/*/; do
    flags="$flags -isystem $folder"
done
find drivers -name '*.cpp' | sort | sed 's/.*/#include "&"/' |
    c++ -std=c++20 -fsyntax-only -Wall -Wextra -Werror -xc++ $flags -include rte_config.h \
        -I. -Iinclude -Idrivers/net/ib -DALLOW_EXPERIMENTAL_API -DALLOW_INTERNAL_API \
        -DIBPMD_VERSION='"0"' -
echo "net_ib compiles against DPDK $(cat "$dpdk/VERSION")"
