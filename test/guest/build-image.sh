#!/bin/bash
# build-image.sh SUITE FOLDER: writes FOLDER/debian/vmlinux, the kernel of that Debian suite, and
# FOLDER/initramfs, unless they are up to date. Nothing is installed, so it needs no root.
set -euo pipefail
shopt -s inherit_errexit
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "build-image.sh: $*" >&2
    exit 1
}

(($# == 2)) || fail "usage: build-image.sh SUITE FOLDER"
here=$(dirname "$(realpath "$0")")
suite=$1
out=$(realpath -m "$2")
debian=$out/debian
root=$out/root
protocol=$here/../../lib/sim/daemon/cable_protocol.h
stock_modules=(virtio_pci virtio_console 9pnet_virtio 9p veth ib_ipoib ib_uverbs ib_umad)
host_programs=(arping dash dnsmasq ip ping socat udevadm)

add_modules() {
    local module name release
    release=$(basename "$debian"/lib/modules/*)
    modprobe -C /dev/null -d "$debian" -S "$release" --show-depends -a "${stock_modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            name=$(basename "$module" .xz)
            xz -dcf "$module" >"$root/modules/$name"
            echo "$name"
        done >"$root/modules/order"

    cp -r "$here/vhca" "$out/"
    cp "$protocol" "$out/vhca/"
    PATH=$debian/usr/bin:$PATH make -s -j"$(nproc)" -C "$debian/usr/src/linux-headers-$release" \
        M="$out/vhca" CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS="-g0 -B$debian/usr/bin/" modules
    cp "$out/vhca/vhca.ko" "$root/modules/"
    echo vhca.ko >>"$root/modules/order"
}

# From the package, not the host: installing it would rename the host's own adapters.
add_naming_rule() {
    [[ -d $out/rdma-core ]] || (
        cd "$out"
        apt-get download -qq -o APT::Sandbox::User="$(id -un)" rdma-core ||
            fail "cannot fetch rdma-core: run apt-get update"
        dpkg-deb -x rdma-core_*.deb rdma-core
        rm rdma-core_*.deb
    )
    find "$out/rdma-core" -name rdma_rename -exec cp {} "$root/lib/udev/" \;
    find "$out/rdma-core" -name '*persistent-naming.rules' -exec cp {} "$root/lib/udev/rules.d/" \;
}

add_programs() {
    local program
    cp "$here/inside/init" "$root/"
    cp "$here/inside/start-ib0" "$root/usr/bin/"
    cp "$(command -v busybox)" "$root/bin/"
    for program in "${host_programs[@]}"; do
        cp "$(command -v "$program")" "$root/usr/bin/"
    done
    ln -s udevadm "$root/usr/bin/systemd-udevd"
    cc -O2 -Wall -Wextra -pthread -o "$root/usr/bin/pump" "$here/inside/pump.c"
    # ldd fails on a script, and on a static BusyBox, which needs nothing.
    { ldd "$root"/usr/bin/* "$root/bin/busybox" "$root/lib/udev/rdma_rename" || true; } 2>/dev/null |
        grep -oP '\s\K/\S+' | sort -u | xargs cp -L --parents -t "$root"
    echo root:x:0:0::/:/usr/bin/dash >"$root/etc/passwd"
    echo root:x:0: >"$root/etc/group"
}

for program in apt-get busybox cc cpio depmod make xz zstd "${host_programs[@]}"; do
    command -v "$program" >/dev/null ||
        fail "$program is missing: install the Debian packages in scripts/packages/guest.txt"
done

mkdir -p "$out"
exec 9>"$out/lock"
flock 9
sources=$(cat "$here/build-image.sh" "$protocol" "$here"/vhca/* "$here"/inside/* | sha256sum)
[[ -d $debian && $(cat "$out/sources" 2>/dev/null) == "$sources" ]] && exit
[[ -d $debian ]] || "$here/fetch-kernel.sh" "$suite" "$debian"

echo "Building the guest's image" >&2
rm -rf "$root" "$out/vhca" "$out/sources"
mkdir -p "$root"/{bin,dev,etc,host,modules,proc,run,sys,tmp,usr/bin,usr/lib/udev/rules.d,var/run}
ln -s usr/lib "$root/lib"
add_modules
add_naming_rule
add_programs
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$out/initramfs"
rm -r "$root" "$out/vhca"
echo "$sources" >"$out/sources"
