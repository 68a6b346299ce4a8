# The plugins that every node is to run, as in a file for `cni-shim apply`. A change here rolls
# from node to node. A source is a path in pluginImage, or a file of the node under /host.
#
#   plugins:
#     - source: /plugins
#       only: [portmap]
#     - native: true
plugins: []

# Any image that holds the sources above. It needs no shell, and none of its own programs is started.
pluginImage: ""

# cni-shim's own image. Without a tag, it is the chart's version.
image:
  repository: localhost/cni-shim
  tag: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The runtime's CNI bin dir. Empty lets cni-shim find it. k3s without flannel needs /opt/cni/bin.
stableDir: ""

# Try each change on a throwaway pod first. That takes the capability SYS_ADMIN.
trial: true

# How many nodes may be without a ready pod, as a number or a percentage. A node that is offline
# counts, so with 1 a single offline node stops a rollout.
maxUnavailable: 1
# How long a node's pod must stay ready before the next node is changed. This is the time in which
# real pods can show that the new builds fail. The probe takes up to a minute to notice.
minReadySeconds: 120

nodeSelector:
  kubernetes.io/os: linux
affinity: {}

# Run `cni-shim heal` on every node, once in each period. If this is off, pods that start or stop
# have nothing freed or restored either.
heal:
  enabled: true
  every: 5m

# Serve /metrics on each node's own network.
metrics:
  enabled: false
  # Empty listens on every address of the node.
  address: ""
  port: 9743
  # Trace every call, so that the latencies cover all pods. It makes each call a little slower.
  latencies: false
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap with a dashboard for Grafana.
  dashboard: false
  # For those three, so that Prometheus and Grafana select them.
  labels: {}

# For each container.
resources:
  requests:
    cpu: 5m
    memory: 16Mi
