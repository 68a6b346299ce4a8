#!/usr/bin/env bash
# `make demo`: a pod lives through an upgrade, a refused one and a rollback, on a private node.
# Then a faulty add-on is undone by itself.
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

say "An add-on joins the network, and a script stands in for containerd and kubelet."
# cni-shim knows a runtime by its name, and a pod that has started by libcni's cache.
cat >/tmp/containerd <<'RUNTIME'
#!/bin/bash
export CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin CNI_NETNS=/run/netns/$1
export CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=demo;K8S_POD_NAME=$1"
ip netns add "$1"
for attempt in 1 2 3; do
    export CNI_CONTAINERID=$1$attempt
    if answer=$(CNI_COMMAND=ADD /opt/cni/bin/add-on <"$2"); then
        jq '{result: .}' <<<"$answer" >"/var/lib/cni/results/demo-$CNI_CONTAINERID-eth0"
        echo "pod $1, attempt $attempt: started"
        exit 0
    fi
    echo "pod $1, attempt $attempt: $(jq -r .msg <<<"$answer")"
    CNI_COMMAND=DEL /opt/cni/bin/add-on <"$2"
done
exit 1
RUNTIME
chmod +x /tmp/containerd
mkdir -p /var/lib/cni/results
jq '.type = "add-on"' "$network" >/tmp/network

# bring RELEASE COMMAND: writes an add-on into the stable directory, as its installer would. It runs
# that shell command on a real pod's ADD, and otherwise is bridge.
bring() {
    cat >"/tmp/add-on-$1" <<PLUGIN
#!/bin/sh
case \$CNI_COMMAND/\$CNI_ARGS in ADD/*NAMESPACE=demo*) $2 ;; esac
[ -z "\$CNI_COMMAND" ] || exec $(cni-shim which bridge)
PLUGIN
    chmod +x "/tmp/add-on-$1"
    # cni-shim leaves scripts alone, so the lab's compiled launcher goes in front.
    printf '\0%s\n/dev/null\nadd-on /tmp/add-on-%s\n' "$1" "$1" |
        cat target/debug/lab-multicall - >/tmp/add-on
    install /tmp/add-on /opt/cni/bin/.new
    mv /opt/cni/bin/.new /opt/cni/bin/add-on
}

# await TEXT: waits until the history has it.
await() {
    for _ in {1..300}; do
        [[ $(cni-shim history) != *"$1"* ]] || return 0
        sleep 0.1
    done
    echo "demo: the history never had '$1'" >&2
    exit 1
}

bring 1 true
mv /tmp/network "$network"
show cni-shim sync --conf-dir /etc/cni/net.d
/tmp/containerd shop "$network"

say "Its installer brings a build that fails every pod. From here on, nobody helps."
bring 2 "echo '{\"code\": 999, \"msg\": \"the datastore is unknown\"}' && exit 1"
# A pod's loopback passes an entry, which notices the file.
CNI_COMMAND=ADD CNI_CONTAINERID=shop1 CNI_NETNS=/run/netns/shop CNI_IFNAME=lo CNI_PATH=/opt/cni/bin \
    /opt/cni/bin/loopback <<<'{"cniVersion": "1.0.0", "name": "lo", "type": "loopback"}' >/dev/null
await "adopt add-on@$(sha256sum /tmp/add-on | cut -c-7)"
for pod in cart search mail; do
    /tmp/containerd "$pod" "$network"
done
await "failed real pods"
/tmp/containerd blog "$network"
show cni-shim history
show cni-shim trace show --failed
