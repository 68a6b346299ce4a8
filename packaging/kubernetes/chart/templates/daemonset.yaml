{{- $hasWork := or .Values.heal.enabled .Values.metrics.enabled }}
{{- $hasSidecar := and $hasWork (semverCompare ">=1.29-0" .Capabilities.KubeVersion.Version) -}}
# Installs cni-shim on every node. docs/fleet.md explains it, and each of the pod's privileges.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cni-shim.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cni-shim.labels" . | nindent 6 }}
  # An update stops at the first nodes that refuse it, or on which doctor finds an error, as it
  # does when real pods fail. A node whose pod is not ready gets the next update at once.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- include "cni-shim.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: doctor
        # The plugins that every node is to run. They are part of the pod, because a ConfigMap
        # would reach a node that restarts before the update does.
        cni-shim/declaration: |
          {{- dict "plugins" .Values.plugins | toYaml | nindent 10 }}
        {{- if and (or .Values.trial .Values.heal.enabled) (semverCompare "<1.30-0" .Capabilities.KubeVersion.Version) }}
        {{- range ternary (list "idle" "install" "doctor") (list "install" "doctor") $hasSidecar }}
        container.apparmor.security.beta.kubernetes.io/{{ . }}: unconfined
        {{- end }}
        {{- end }}
    spec:
      # The pod must start on a node whose plugins do not work.
      hostNetwork: true
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- range $key, $value := pick .Values "nodeSelector" "affinity" "imagePullSecrets" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}

      initContainers:
        {{- if $hasSidecar }}
        # This starts first, so a node that refuses an update is still healed and still reports.
        - name: idle
          image: {{ include "cni-shim.image" . | quote }}
          restartPolicy: Always
          {{- include "cni-shim.idle" . | nindent 10 }}
          {{- include "cni-shim.onNode" . | nindent 10 }}
        {{- end }}
        {{- if .Values.pluginImage }}
        # cni-shim is static, so a copy of it runs in the image of plugins.
        - name: copy
          image: {{ include "cni-shim.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [copy-programs, /cni-shim/bin]
          securityContext:
            capabilities:
              drop: [ALL]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - name: programs
              mountPath: /cni-shim/bin
        {{- end }}
        - name: install
          image: {{ .Values.pluginImage | default (include "cni-shim.image" .) | quote }}
          {{- if .Values.pluginImage }}
          command: [/cni-shim/bin/cni-shim]
          {{- end }}
          args:
            - apply
            - /cni-shim/declaration/plugins.yaml
            # With no plugins declared, a new node waits for those of its network provider.
            - --require-plugins
            - {{ ternary "--heal" "--no-heal" .Values.heal.enabled }}
            {{- if not .Values.trial }}
            - --no-trial
            {{- end }}
          {{- include "cni-shim.onNode" . | nindent 10 }}
            - name: declaration
              mountPath: /cni-shim/declaration
            {{- if .Values.pluginImage }}
            - name: programs
              mountPath: /cni-shim/bin
            {{- end }}

      containers:
        - name: doctor
          image: {{ include "cni-shim.image" . | quote }}
          {{- if $hasSidecar }}
          args: [idle]
          {{- else }}
          {{- include "cni-shim.idle" . | nindent 10 }}
          {{- end }}
          readinessProbe:
            exec:
              command: [cni-shim, doctor]
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 2
          {{- if .Values.metrics.latencies }}
          # Tracing ends with the pod, and so with the value or the release.
          lifecycle:
            postStart:
              exec:
                command: [cni-shim, trace, "on", --for=always]
            preStop:
              exec:
                command: [cni-shim, trace, "off"]
          {{- end }}
          {{- include "cni-shim.onNode" . | nindent 10 }}

      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: declaration
          downwardAPI:
            items:
              - path: plugins.yaml
                fieldRef:
                  fieldPath: metadata.annotations['cni-shim/declaration']
        {{- if .Values.pluginImage }}
        - name: programs
          emptyDir: {}
        {{- end }}
