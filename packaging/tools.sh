#!/usr/bin/env bash
# Installs what making and checking a release needs: packages of Debian or Ubuntu, and programs of
# conda-forge under target/tools.
#
#   packaging/tools.sh linkers ARCH... | helm | tests | nomad | audit | rust VERSION
cd "$(dirname "$0")/.." || exit
source packaging/common.sh

# from_conda_forge DIR PACKAGE...
from_conda_forge() {
    local prefix=$PWD/target/tools/$1
    [[ ! -e $prefix/complete ]] || return 0
    command -v micromamba >/dev/null || die "install micromamba, which fetches ${*:2}"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "${@:2}"
    touch "$prefix/complete"
}

case ${1:-} in
linkers)
    packages=(jq)
    for arch in "${@:2}"; do
        describe "$arch"
        [[ $arch == "$(uname -m)" ]] || packages+=("gcc-${gnu/_/-}" "libc6-dev-$debian_arch-cross")
    done
    scripts/setup-lab.sh "${packages[@]/#/package:}"
    ;;
helm) command -v helm >/dev/null || from_conda_forge helm kubernetes-helm ;;
tests)
    scripts/setup-lab.sh package:lintian package:man-db promtool
    from_conda_forge tests etcd kubernetes-{client,node,server}=1.34
    ;;
nomad) from_conda_forge nomad nomad ;;
audit) from_conda_forge audit actionlint cargo-deny ;;
rust) from_conda_forge "rust-$2" "rust=$2" ;;
*) die "choose from: linkers ARCH..., helm, tests, nomad, audit, rust VERSION" ;;
esac
