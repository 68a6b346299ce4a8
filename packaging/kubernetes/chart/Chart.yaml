apiVersion: v2
name: cni-shim
description: Keeps every node on the CNI plugins that you name, one node at a time
type: application
# Both are the version in Cargo.toml. `make dist` checks that.
version: 0.3.0
appVersion: 0.3.0
keywords: [cni, k3s, containerd]
