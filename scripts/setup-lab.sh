#!/usr/bin/env bash
# Installs what the tests need on Debian or Ubuntu, and caches real components under target/lab.
#
#   scripts/setup-lab.sh [COMPONENT...]      all when none is named; `packages` fetches none
#
# `qemu` is fetched only when it is named, and `package:NAME` installs one more system package.
# Components are unpacked from several Debian releases and never installed, so no service starts.
# DEBIAN_MIRROR overrides the archive that they come from.
set -euo pipefail

checkout=$(dirname "$(realpath "$0")")/..
lab=$checkout/target/lab
readonly keyring=/usr/share/keyrings/debian-archive-keyring.gpg

readonly last_release=f838082
readonly all_components=(
    plugins-0.9 plugins-1.1 plugins-1.9 containerd-1.6 containerd-2 cnitool last-release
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

# Runs apt-get on one Debian release, with sources, lists and a cache of its own.
release_apt() {
    local state=$work/apt-$1
    shift
    apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$state/lists" -o Dir::State::Status=/dev/null \
        -o Dir::Cache="$state" -o Acquire::Languages=none -o Acquire::Retries=3 \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# add_source RELEASE deb|deb-src: fetches that index, with its signature checked.
add_source() {
    local state=$work/apt-$1
    ! grep -qs "^$2 " "$state/sources.list" || return 0
    find_mirror
    mkdir -p "$state/lists/partial"
    echo "$2 [signed-by=$keyring] $DEBIAN_MIRROR $1 main" >>"$state/sources.list"
    release_apt "$1" update --error-on=any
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

# The tests prove that what this release wrote on a node still works.
stage_last_release() {
    mkdir "$work/root"
    git -C "$checkout" archive "$last_release" | tar -x -C "$work/root"
    CNI_SHIM_COMMIT=$last_release cargo build --quiet --locked --package cni-shim \
        --package cni-shim-plugins --manifest-path "$work/root/Cargo.toml" --target-dir "$work/target"
    mv "$work"/target/debug/{cni-shim,cni-shim-plugins} "$work/stage"
}

# Installed, this package would register itself with the machine's kernel.
stage_qemu() {
    unpack bookworm qemu-user-static 1:7.2
    mv "$work"/root/usr/bin/qemu-{aarch64,arm}-static "$work/stage"
}

fetch() {
    echo "setup-lab: fetching $1"
    rm -rf "$work/root"
    mkdir "$work/stage"
    case $1 in
    plugins-0.9) stage_plugins bullseye 0.9.0 ;;
    plugins-1.1) stage_plugins bookworm 1.1.1 ;;
    plugins-1.9) stage_plugins unstable 1.9.1 ;;
    containerd-1.6) stage_containerd bookworm 1.6 ;;
    containerd-2) stage_containerd unstable 2.1 ;;
    cnitool) stage_cnitool ;;
    last-release) stage_last_release ;;
    qemu) stage_qemu ;;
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
    last-release)
        # A tarball or a shallow clone lacks that commit. The tests that need it are then skipped.
        if [[ ! -d $lab/$component ]] && git -C "$checkout" cat-file -e "$last_release" 2>/dev/null; then
            fetch "$component"
        fi
        ;;
    *) [[ -d $lab/$component ]] || fetch "$component" ;;
    esac
done
