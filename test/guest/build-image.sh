#!/bin/bash
# build-image.sh FOLDER: writes FOLDER/kernel and FOLDER/initramfs, unless they are up to date.
# Debian's kernel packages are unpacked in FOLDER. Nothing is installed, so it needs no root.
set -euo pipefail
shopt -s inherit_errexit
PATH=$PATH:/usr/sbin:/sbin

here=$(dirname "$(realpath "$0")")
out=$(realpath -m "${1:?usage: build-image.sh FOLDER}")
root=$out/root
protocol=$here/../../lib/sim/daemon/cable_protocol.h
stock_modules=(virtio_pci virtio_console veth ib_ipoib)
host_programs=(arping dash dnsmasq ip ping socat)

fail() {
    echo "build-image.sh: $*" >&2
    exit 1
}

dependencies() {
    apt-cache depends "$1" | awk -v pattern="$2" '$1 == "Depends:" && $2 ~ pattern { print $2 }'
}

# Fills $debian with the headers of $release, its kernel, and the folders of the modules we load.
unpack_kernel() {
    local parts package staging=$out/unpacking
    echo "Fetching Debian's Linux $release" >&2
    mapfile -t parts < <(dependencies "linux-headers-$release" '^linux-(headers|kbuild)-')
    rm -rf "$staging" "$out"/linux-*
    mkdir -p "$staging/files"
    (cd "$staging" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" \
        "linux-image-$release" "linux-headers-$release" "${parts[@]}") ||
        fail "cannot fetch the kernel: run apt-get update"
    dpkg-deb --fsys-tarfile "$staging"/linux-image-*.deb |
        tar -x -C "$staging/files" --wildcards '*/vmlinuz-*' '*/modules.*' '*/infiniband/core/*' \
            '*/ipoib/*' '*/drivers/virtio/*' '*/virtio_console.ko*' '*/veth.ko*'
    for package in "$staging"/linux-{headers,kbuild}-*.deb; do
        dpkg-deb -x "$package" "$staging/files"
    done
    depmod -b "$staging/files" "$release"
    mv "$staging/files" "$debian"
    rm -r "$staging"
}

add_modules() {
    local module headers=$debian/usr/src/linux-headers-$release
    modprobe -C /dev/null -d "$debian" -S "$release" --show-depends -a "${stock_modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$root/modules/"
            basename "$module"
        done >"$root/modules/order"

    # The headers' Makefile names its common half by the installed path.
    sed -i "s|^include .*/usr/src/|include $debian/usr/src/|" "$headers/Makefile"
    cp -r "$here/vhca" "$out/"
    cp "$protocol" "$out/vhca/"
    make -s -j"$(nproc)" -C "$headers" M="$out/vhca" CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug -o "$root/modules/vhca.ko" "$out/vhca/vhca.ko"
    echo vhca.ko >>"$root/modules/order"
}

add_programs() {
    local program
    cp "$here/inside/init" "$root/"
    cp "$(command -v busybox)" "$root/bin/"
    for program in "${host_programs[@]}"; do
        cp "$(command -v "$program")" "$root/usr/bin/"
    done
    cc -O2 -Wall -Wextra -pthread -o "$root/usr/bin/pump" "$here/inside/pump.c"
    # ldd fails on a static BusyBox, which needs nothing.
    { ldd "$root"/usr/bin/* "$root/bin/busybox" || true; } 2>/dev/null |
        grep -oP '\s\K/\S+' | sort -u | xargs cp -L --parents -t "$root"
    echo root:x:0:0::/:/usr/bin/dash >"$root/etc/passwd"
    echo root:x:0: >"$root/etc/group"
}

# Unpacking itself takes an emulated kernel as long as the rest of its boot, so do that here.
add_kernel() {
    local packed=$debian/boot/vmlinuz-$release start
    start=$(LC_ALL=C grep -aboP '\xfd7zXZ\x00' "$packed" | awk -F: 'NR == 1 { print $1 }')
    xz -dc --single-stream < <(tail -c "+$((start + 1))" "$packed") >"$out/kernel"
}

for program in apt-get busybox cc cpio depmod make xz "${host_programs[@]}"; do
    command -v "$program" >/dev/null ||
        fail "$program is missing: install the Debian packages in scripts/packages/guest.txt"
done

mkdir -p "$out"
exec 9>"$out/lock"
flock 9
sources=$(cat "$here/build-image.sh" "$protocol" "$here"/vhca/* "$here"/inside/* | sha256sum)
[[ $(cat "$out/sources" 2>/dev/null) == "$sources" ]] && exit

image=$(dependencies linux-image-amd64 '^linux-image-' || true)
[[ $image ]] ||
    fail "apt knows no linux-image-amd64: this needs Debian on x86-64, and apt-get update"
release=${image#linux-image-}
debian=$out/linux-$release
[[ -d $debian ]] || unpack_kernel

echo "Building the guest's image" >&2
rm -rf "$root" "$out/vhca" "$out/sources"
mkdir -p "$root"/{bin,dev,etc,modules,proc,run,sys,tmp,usr/bin,var/run}
add_modules
add_programs
add_kernel
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$out/initramfs"
rm -r "$root" "$out/vhca"
echo "$sources" >"$out/sources"
