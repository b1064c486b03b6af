#!/bin/bash
# fetch-kernel.sh SUITE FOLDER: unpacks the kernel of a Debian suite, such as bookworm or testing,
# as the new FOLDER, with its headers and the compiler that built it. They come from the host's own
# mirror, through a private apt. Nothing is installed, so it needs no root.
# The status is 77 if the host has no Debian mirror.
set -euo pipefail
shopt -s inherit_errexit nullglob
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "fetch-kernel.sh: $1" >&2
    exit "${2:-1}"
}

(($# == 2)) || fail "usage: fetch-kernel.sh SUITE FOLDER"
suite=$1
target=$(realpath -m "$2")
work=$target.partial
files=$work/files

private_apt() {
    "$1" -qq -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=/dev/null \
        -o Dir::Etc::preferences=/dev/null -o Dir::Etc::preferencesparts="$work/empty" \
        -o Dir::State::lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work" \
        -o Dir::Cache::pkgcache=all.bin -o Dir::Cache::srcpkgcache=lists.bin -o APT::Default-Release= \
        -o Acquire::Retries=3 -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)" "${@:2}"
}

# The packages that would be installed with these, on an empty system.
closure() {
    private_apt apt-get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'
}

# Newer suites have the kernel and its modules in packages of their own.
image_packages() {
    private_apt apt-cache depends --recurse --important linux-image-amd64 |
        grep -E '^linux-(image|binary|modules|base)-[0-9]'
}

# The compiler and kbuild's tools need their own suite's C library, so each gets a launcher.
add_launchers() {
    local libraries=$files/usr/lib/x86_64-linux-gnu program
    find "$files"/usr/{bin,lib*/gcc,lib/linux-kbuild-*} -type f -executable ! -name '*.so*' -print0 |
        xargs -0 grep -lF /lib64/ld-linux-x86-64.so.2 |
        while read -r program; do
            mv "$program" "$program.elf"
            # shellcheck disable=SC2016  # The launcher expands this.
            printf '#!/bin/bash\nexec %q --argv0 "$0" --library-path %q %q "$@"\n' \
                "$target${libraries#"$files"}/ld-linux-x86-64.so.2" "$target${libraries#"$files"}" \
                "$target${program#"$files"}.elf" >"$program"
            chmod +x "$program"
        done
}

# Unpacking itself takes an emulated kernel as long as the rest of its boot, so do that here. The
# boot protocol's header says where the payload is; its last four bytes are a length.
add_vmlinux() {
    local packed=("$files"/boot/vmlinuz-* "$files"/lib/modules/*/vmlinuz*) sectors offset length
    read -r sectors < <(od -An -tu1 -j0x1f1 -N1 "${packed[0]}")
    read -r offset length < <(od -An -tu4 -j0x248 -N8 "${packed[0]}")
    dd if="${packed[0]}" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) \
        count=$((length - 4)) bs=1M status=none | zstd -dc >"$files/vmlinux"
}

# shellcheck disable=SC2016  # apt expands this.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
[[ $mirror ]] || fail "apt knows no Debian mirror: this needs Debian, and apt-get update" 77

echo "Fetching the kernel of Debian $suite" >&2
rm -rf "$work"
mkdir -p "$work"/{lists/partial,empty} "$files"/usr/lib
ln -s usr/lib "$files/lib"
cd "$work"
echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >sources.list
private_apt apt-get update --error-on=any || fail "cannot read the suite $suite at $mirror"
image=$(image_packages)
tools=$(closure linux-headers-amd64 | grep -vE '^lib[a-z]+san[0-9]')
# shellcheck disable=SC2086  # Lists of names.
private_apt apt-get download $image $tools || fail "cannot download the kernel of $suite"

for package in *.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x -C "$files" --keep-directory-symlink \
        --no-same-owner --exclude ./usr/share --exclude '*/kernel/sound' \
        --exclude '*/drivers/gpu' --exclude '*/drivers/media' --exclude '*/drivers/net/*/*'
done
release=$(basename "$files"/lib/modules/*)
depmod -b "$files" "$release"
# The headers' Makefile names its two halves by their installed paths.
sed -i -E "s|([ =])[^ =]*/usr/src/|\1$target/usr/src/|" "$files/usr/src/linux-headers-$release/Makefile"
add_launchers
add_vmlinux
mv "$files" "$target"
rm -r "$work"
