#!/usr/bin/env bash
# Packs what build.sh has built into dist/, in place of all that is there.
#
#   packaging/pack.sh ARCH...
cd "$(dirname "$0")/.." || exit
source packaging/common.sh
shopt -s nullglob

# Runs a cni-shim that this machine can execute.
cni_shim() {
    if [[ -n $runnable ]]; then "$runnable" "$@"; else cargo run --locked --quiet -- "$@"; fi
}

# stage_share DIR: the files that are the same for every architecture.
stage_share() {
    mkdir -p "$1"/{man/man1,bash-completion/completions,fish/vendor_completions.d,zsh/site-functions}
    cni_shim manual --man "$1/man/man1"
    cni_shim completions bash >"$1/bash-completion/completions/cni-shim"
    cni_shim completions fish >"$1/fish/vendor_completions.d/cni-shim.fish"
    cni_shim completions zsh >"$1/zsh/site-functions/_cni-shim"
    install -m644 packaging/cni-shim-plugins.1 "$1/man/man1"
    install -m644 -Dt "$1/cni-shim" packaging/systemd/cni-shim.conf packaging/kubernetes/*.json
    install -m644 -Dt "$1/doc/cni-shim" LICENSE ./*.md
    install -m644 -Dt "$1/doc/cni-shim/docs" docs/*.md
}

# The licences of all that is linked in, which a binary must carry.
notices() {
    local name release licence dir file
    cat packaging/notices.txt
    cargo tree --locked --target "$target" "${programs[@]/#/--package=}" \
        --edges normal,no-proc-macro --prefix none --format '{p}' | cut -d' ' -f1,2 >"$work/linked"
    cargo metadata --locked --format-version 1 --filter-platform "$target" |
        jq -r '.packages[] | select(.source) | [.name, .version, .license, .manifest_path] | @tsv' |
        while IFS=$'\t' read -r name release licence dir; do
            grep -qxF "$name v$release" "$work/linked" || continue
            printf '\n======== %s %s (%s)\n' "$name" "$release" "$licence"
            for file in "${dir%/*}"/{LICEN[CS]E,COPYING,NOTICE}*; do
                [[ ! -f $file ]] || { echo && cat "$file"; }
            done
        done
}

readonly chart=packaging/kubernetes/chart
command -v helm >/dev/null || die "helm is missing; \`make dist\` fetches it"
[[ $(grep -cxF -e "version: $version" -e "appVersion: $version" "$chart/Chart.yaml") == 2 ]] ||
    die "set version and appVersion in $chart/Chart.yaml to $version"

runnable=
for arch; do
    describe "$arch"
    [[ -x $built/cni-shim ]] || die "nothing is built for $arch; run packaging/build.sh $arch"
    [[ $arch != "$(uname -m)" ]] || runnable=$built/cni-shim
done
stage_share "$work/share"
rm -rf dist
mkdir dist

for arch; do
    describe "$arch"
    # A tree to lay over a prefix such as /usr/local. Every other form is made from it.
    name=cni-shim-$version-$arch
    install -Dt "$work/$name/bin" "${programs[@]/#/$built/}"
    cp -r "$work/share" "$work/$name"
    install -m644 -Dt "$work/$name/lib/systemd/system" packaging/systemd/cni-shim-heal.*
    notices >"$work/$name/share/doc/cni-shim/NOTICES"

    install "$built/cni-shim" "dist/$name"
    pack "$work" "$name" | gzip -9n >"dist/$name.tar.gz"
    packaging/deb/pack.sh "$arch" "$work/$name"
    trees+=("$arch=$work/$name")
done
packaging/kubernetes/image.sh "${trees[@]}" >"dist/cni-shim-$version-image.tar"
cp -r "$chart" "$work/cni-shim"
chmod -R u=rwX,go=rX "$work/cni-shim"
pack "$work" cni-shim | gzip -9n >"dist/cni-shim-$version-chart.tgz"
helm template cni-shim "$chart" --namespace kube-system --kube-version 1.30.0 \
    >"dist/cni-shim-$version-daemonset.yaml"

cd dist || exit
sha256sum cni-shim* >SHA256SUMS
ls -l
