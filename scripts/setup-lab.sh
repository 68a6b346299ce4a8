#!/usr/bin/env bash
# Installs what the tests need on Debian or Ubuntu, and caches real components under target/lab.
#
#   scripts/setup-lab.sh [COMPONENT...]      all when none is named; `packages` fetches none
#
# `netavark`, `promtool`, `qemu`, and the `qemu-system` and `linux-*` of lab/guest.sh are fetched only when named.
# `package:NAME` installs one more system package.
# Components are unpacked from several Debian releases and never installed, so no service starts.
# DEBIAN_MIRROR overrides the archive that they come from, and DEBIAN_ARCHIVE that of old releases.
set -euo pipefail

checkout=$(dirname "$(realpath "$0")")/..
lab=$checkout/target/lab
readonly keyrings=/usr/share/keyrings/debian-archive-keyring.gpg,/usr/share/keyrings/debian-archive-removed-keys.gpg

readonly all_components=(
    plugins-0.9 plugins-1.1 plugins-1.9 containerd-1.6 containerd-2 cnitool
)
readonly system_packages=(
    busybox-static conntrack curl debian-archive-keyring gcc iperf3 iproute2 iptables
    iputils-ping jq mount nftables openssl shellcheck strace time util-linux
)

die() {
    echo "setup-lab: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "setup-lab: installing ${missing[*]}"
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian's archive as this machine knows it: from apt's sources, or on Ubuntu from debootstrap.
find_mirror() {
    [[ -z ${DEBIAN_MIRROR:-} ]] || return 0
    # shellcheck disable=SC2016 # apt expands the field
    DEBIAN_MIRROR=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    if [[ -z $DEBIAN_MIRROR ]]; then
        install_packages debootstrap
        DEBIAN_MIRROR=$(sed -n 's/^DEF_MIRROR="\(.*\)"$/\1/p' /usr/sbin/debootstrap)
    fi
    [[ -n $DEBIAN_MIRROR ]] || die "no Debian mirror is configured; set DEBIAN_MIRROR"
}

# Where Debian keeps the releases that it no longer supports. debootstrap knows it for the oldest.
find_archive() {
    [[ -z ${DEBIAN_ARCHIVE:-} ]] || return 0
    install_packages debootstrap
    DEBIAN_ARCHIVE=$(sed -n 's/^default_mirror //p' /usr/share/debootstrap/scripts/woody)
}

# Runs apt-get on one Debian release, with sources, lists and a cache of its own.
release_apt() {
    local state=$work/apt-$1
    shift
    apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$state/lists" -o Dir::State::Status=/dev/null \
        -o Dir::Cache="$state" -o Acquire::Languages=none -o Acquire::Retries=3 \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# add_source RELEASE deb|deb-src: fetches that index, with its signature checked. A release that has
# left the mirror is looked for in the archive.
add_source() {
    local state=$work/apt-$1
    ! grep -qs "^$2 " "$state/sources.list" || return 0
    mkdir -p "$state/lists/partial"
    touch "$state/sources.list"
    find_mirror
    try_source "$1" "$2" "$DEBIAN_MIRROR" || { find_archive && try_source "$1" "$2" "$DEBIAN_ARCHIVE"; }
}

# try_source RELEASE deb|deb-src URI: leaves the source in the list only if it works.
try_source() {
    local list=$work/apt-$1/sources.list
    echo "$2 [signed-by=$keyrings] $3 $1 main" >>"$list"
    release_apt "$1" update --error-on=any || { sed -i '$d' "$list" && false; }
}

# unpack RELEASE PACKAGE MINIMUM: unpacks a package into $work/root.
unpack() {
    local release=$1 package=$2 minimum=$3 state=$work/apt-$1 version
    add_source "$release" deb
    (cd "$state" && release_apt "$release" download "$package")
    version=$(dpkg-deb --field "$state/$package"_*.deb Version)
    dpkg --compare-versions "$version" ge "$minimum" ||
        die "Debian $release has $package $version, and the tests need $minimum"
    dpkg-deb --extract "$state/$package"_*.deb "$work/root"
}

stage_plugins() {
    unpack "$1" containernetworking-plugins "$2"
    local bridge
    bridge=$(find "$work/root" -type f -name bridge)
    mv "$(dirname "$bridge")"/* "$work/stage"
}

stage_containerd() {
    unpack "$1" containerd "$2"
    unpack bookworm runc 1.1
    mv "$work"/root/usr/bin/{containerd,containerd-shim-runc-v2,ctr} "$work/root/usr/sbin/runc" \
        "$work/stage"
}

# Debian ships cnitool as source only.
stage_cnitool() {
    install_packages golang-go
    local module=github.com/containernetworking/cni
    add_source bookworm deb-src
    mkdir -p "$work/root/src/$module"
    (cd "$work/root" && release_apt bookworm source --download-only golang-github-appc-cni)
    tar -xf "$work"/root/*.orig.tar.* -C "$work/root/src/$module" --strip-components 1
    GO111MODULE=off CGO_ENABLED=0 GOPATH=$work/root GOCACHE=$work/go \
        go build -o "$work/stage/cnitool" "$module/cnitool"
}

# For benchmarks. It needs the C library of its own release, and is started by that library's loader.
stage_netavark() {
    unpack unstable netavark 1.17
    unpack unstable libc6 2.36
    unpack unstable libgcc-s1 12
    find "$work/root" -type f \( -name netavark -o -name 'lib[cm].so.6' -o -name libgcc_s.so.1 \) \
        -path '*/lib/*' -exec mv -t "$work/stage" {} +
    find "$work/root" -type f -name 'ld-linux*' -exec mv {} "$work/stage/ld.so" ';'
}

# Installed, this package would start Prometheus itself.
stage_promtool() {
    unpack bookworm prometheus 2.42
    mv "$work/root/usr/bin/promtool" "$work/stage"
}

# Installed, this package would register itself with the machine's kernel.
stage_qemu() {
    unpack bookworm qemu-user-static 1:7.2
    mv "$work"/root/usr/bin/qemu-{aarch64,arm}-static "$work/stage"
}

# The machine's own qemu, with whichever libraries it lacks. Installing it could remove other packages.
stage_qemu_system() {
    local packages
    as_root apt-get -qq update
    mapfile -t packages < <(apt-get --simulate install --no-install-recommends qemu-system-x86 |
        awk '$1 == "Inst" { print $2 }')
    ((${#packages[@]})) || return 0
    mkdir "$work/root"
    (cd "$work/root" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${packages[@]}")
    find "$work/root" -name '*.deb' -exec dpkg-deb --extract {} "$work/stage" ';'
}

# Prints the kernel inside a bzImage, which a guest would take seconds to unpack. The header says where
# it is, and its last four bytes are its size.
unpack_kernel() {
    local sectors offset length
    sectors=$(od -An -tu1 -j497 -N1 "$1")
    read -r offset length < <(od -An -tu4 -j584 -N8 "$1")
    # zstd reads xz too.
    dd if="$1" status=none iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) \
        count=$((length - 4)) bs=1M | zstd --decompress --stdout
}

# stage_linux RELEASE: that release's kernel, its modules, and an initramfs for lab/guest.sh.
stage_linux() {
    install_packages cpio e2fsprogs ipvsadm kmod xz-utils zstd
    local package version modules=$work/stage/lib/modules PATH=$PATH:/usr/sbin
    unpack "$1" linux-image-amd64 5.10
    package=$(dpkg-deb --field "$work/apt-$1"/linux-image-amd64_*.deb Depends | cut -d' ' -f1)
    version=${package#linux-image-}
    unpack "$1" "$package" 5.10
    unpack_kernel "$work/root/boot/vmlinuz-$version" >"$work/stage/vmlinux"
    mkdir -p "$modules"
    mv "$(find "$work/root" -type d -path "*/lib/modules/$version")" "$modules"
    # Most modules drive hardware that a guest does not have. The rest load faster uncompressed.
    (cd "$modules/$version/kernel" && rm -r sound && find drivers -mindepth 2 -type f -regextype egrep \
        ! -regex 'drivers/(virtio|block|net|net/ipvlan|net/vxlan)/[^/]*' -delete)
    find "$modules" -name '*.ko.xz' -exec xz --decompress {} +
    depmod --basedir "$work/stage" "$version"

    # The initramfs has only the modules that mount the root, so that no network module is loaded.
    mkdir -p "$work/root/initramfs/modules"
    modprobe --dirname "$work/stage" --set-version "$version" --config /dev/null --show-depends \
        --all virtio_pci 9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | nl -nrz |
        while read -r order module; do cp "$module" "$work/root/initramfs/modules/$order.ko"; done
    cp "$(command -v busybox)" "$work/root/initramfs"
    cat >"$work/root/initramfs/init" <<'INIT'
#!/busybox sh
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir /job
/busybox mount -t 9p -o trans=virtio,msize=512000 job /job
exec /busybox sh /job/init
INIT
    chmod +x "$work/root/initramfs/init"
    (cd "$work/root/initramfs" && find . | cpio --quiet --create --format newc) >"$work/stage/initramfs"
}

fetch() {
    echo "setup-lab: fetching $1"
    # Debian 11 is past its end of life, so nothing may depend on finding it.
    if [[ $1 == plugins-0.9 || $1 == linux-5.10 ]] && ! add_source bullseye deb; then
        echo "setup-lab: Debian 11 cannot be reached, so the tests that need $1 will be skipped" >&2
        return
    fi
    rm -rf "$work/root"
    mkdir "$work/stage"
    case $1 in
    plugins-0.9) stage_plugins bullseye 0.9.0 ;;
    plugins-1.1) stage_plugins bookworm 1.1.1 ;;
    plugins-1.9) stage_plugins unstable 1.9.1 ;;
    containerd-1.6) stage_containerd bookworm 1.6 ;;
    containerd-2) stage_containerd unstable 2.1 ;;
    cnitool) stage_cnitool ;;
    netavark) stage_netavark ;;
    promtool) stage_promtool ;;
    qemu) stage_qemu ;;
    qemu-system) stage_qemu_system ;;
    linux-5.10) stage_linux bullseye ;;
    linux-6.1) stage_linux bookworm ;;
    linux-6.12) stage_linux trixie ;;
    *) die "unknown component $1; choose from: ${all_components[*]}" ;;
    esac
    # A component appears whole or not at all, so an interrupted run is simply repeated.
    mv "$work/stage" "$lab/$1"
}

command -v apt-get >/dev/null || die "this script needs Debian or Ubuntu"
(($#)) || set -- "${all_components[@]}"
install_packages "${system_packages[@]}"

mkdir -p "$lab"
lab=$(realpath "$lab")
work=$(mktemp -d "$lab/.work.XXXXXX")
trap 'rm -rf "$work"' EXIT
for component in "$@"; do
    case $component in
    packages) ;;
    package:*) install_packages "${component#*:}" ;;
    *) [[ -d $lab/$component ]] || fetch "$component" ;;
    esac
done
