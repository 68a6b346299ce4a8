#!/usr/bin/env bash
# `make demo`: a pod lives through an upgrade, a refused one and a rollback, on a private node.
#
#   scripts/demo.sh [native | go]
set -euo pipefail

[[ -n ${LAB_NODE:-} ]] || {
    echo "demo: this changes the network, so it runs only through 'make demo'" >&2
    exit 1
}
PATH=$PWD/target/debug:$PATH

readonly network=/etc/cni/net.d/10-demo.conf

say() {
    printf '\n# %s\n' "$*"
}

show() {
    printf '$ %s\n' "$*"
    "$@"
}

# cni VERB POD: calls the network's plugin as a runtime does.
cni() {
    printf '$ CNI_COMMAND=%s CNI_CONTAINERID=%s ... /opt/cni/bin/bridge <%s\n' "$1" "$2" "$network"
    CNI_COMMAND=$1 CNI_CONTAINERID=$2 CNI_NETNS=/run/netns/$2 CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin \
        /opt/cni/bin/bridge <"$network" | jq -c '{ips}'
}

case ${1:-native} in
native)
    say "These are the native plugins. A stripped copy of them plays the next release."
    mkdir /tmp/next
    strip -o /tmp/next/cni-shim-plugins target/debug/cni-shim-plugins
    for name in loopback host-local bridge flannel bandwidth portmap; do
        ln -s cni-shim-plugins "/tmp/next/$name"
    done
    readonly first=(--native) second=(/tmp/next --as native@next)
    ;;
go)
    readonly first=(target/lab/plugins-1.1 --as core@1.1.1)
    readonly second=(target/lab/plugins-1.9 --as core@1.9.1)
    ;;
*)
    echo "demo: PLUGINS is 'native' or 'go', not '$1'" >&2
    exit 2
    ;;
esac

mkdir -p /etc/cni/net.d
cat >"$network" <<'JSON'
{
  "cniVersion": "1.0.0", "name": "demo", "type": "bridge", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.42.0.0/24"}
}
JSON

say "Install plugins into the stable directory."
show cni-shim install "${first[@]}"

say "Attach a pod, and ping it."
show ip netns add web
cni ADD web
show ping -c 1 10.42.0.2

say "Upgrade under the live pod. One rename switches every plugin."
show cni-shim install "${second[@]}"
show ip netns add db
cni ADD db
show ip netns exec db ping -c 1 10.42.0.2

say "The next bridge answers VERSION, and fails every pod. A trial pod meets it first."
mkdir /tmp/faulty
cat >/tmp/faulty/bridge <<'PLUGIN'
#!/bin/sh
case $CNI_COMMAND in
ADD) echo '{"code": 999, "msg": "cannot create the veth pair"}' && exit 1 ;;
*) echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}' ;;
esac
PLUGIN
chmod +x /tmp/faulty/bridge
if show cni-shim install /tmp/faulty/bridge --as faulty@1; then
    echo "demo: the faulty release was not refused" >&2
    exit 1
fi

say "The active plugins still serve, and pass the same trial."
show cni-shim test

say "Roll back. Each pod keeps the build that set it up."
show cni-shim rollback
show cni-shim history
show cni-shim attachments

say "Detach both pods."
cni DEL web
cni DEL db
show cni-shim status
