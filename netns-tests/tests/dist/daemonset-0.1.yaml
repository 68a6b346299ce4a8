# Installs cni-shim on every node. docs/fleet.md explains it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-shim
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cni-shim
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cni-shim
  # One node at a time, so that an update stops at the first that refuses it or finds an error.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cni-shim
    spec:
      # The pod must start on a node whose plugins do not work.
      hostNetwork: true
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      automountServiceAccountToken: false
      enableServiceLinks: false

      initContainers:
        # On a managed node this only upgrades cni-shim and syncs, so a restart undoes nothing.
        # On a new one it fails until the network provider has put plugins there.
        - name: install
          image: localhost/cni-shim:@VERSION@
          args: [install, --require-plugins]
          terminationMessagePolicy: FallbackToLogsOnError
          env: &env
            - name: CNI_SHIM_ROOT
              value: /host
            # Empty means the usual choice. k3s without flannel needs /opt/cni/bin.
            - name: CNI_SHIM_DIR
              value: ""
          volumeMounts: &mounts
            - name: host
              mountPath: /host
              # Or the pod would keep the namespaces and volumes of pods that are gone.
              mountPropagation: HostToContainer
          securityContext: &security
            runAsUser: 0
            capabilities:
              drop: [ALL]
              # The second is for a bin dir that kept the owner of the archive it came from.
              add: [SYS_CHROOT, DAC_OVERRIDE]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            # Under SELinux the usual type of a container may not write the host's files.
            seLinuxOptions:
              type: spc_t
          resources: &resources
            requests:
              cpu: 5m
              memory: 16Mi

      containers:
        - name: doctor
          image: localhost/cni-shim:@VERSION@
          args: [idle]
          readinessProbe:
            exec:
              command: [cni-shim, doctor]
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 2
          env: *env
          volumeMounts: *mounts
          securityContext: *security
          resources: *resources

      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
