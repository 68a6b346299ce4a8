{{/* A release named cni-shim selects its pods as the plain manifest does, so it can replace that. */}}
{{- define "cni-shim.labels" -}}
app.kubernetes.io/name: cni-shim
{{- if ne .Release.Name "cni-shim" }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
{{- end }}

{{/* The metadata of what the Prometheus Operator and Grafana read. */}}
{{- define "cni-shim.monitoringMetadata" -}}
{{- if not .Values.metrics.enabled }}
{{- fail "metrics.podMonitor, metrics.alerts and metrics.dashboard need metrics.enabled=true" }}
{{- end -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (include "cni-shim.labels" . | fromYaml) (.Values.metrics.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "cni-shim.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The arguments and the port of the container that heals and serves metrics. */}}
{{- define "cni-shim.idle" -}}
args:
  - idle
  {{- if .Values.heal.enabled }}
  - --heal-every={{ .Values.heal.every }}
  {{- end }}
  {{- if .Values.metrics.enabled }}
  - --metrics={{ .Values.metrics.address }}:{{ .Values.metrics.port }}
ports:
  - name: metrics
    containerPort: {{ .Values.metrics.port }}
  {{- end }}
{{- end }}

{{/* What every container that works on the node has. It ends in volumeMounts, for more to follow. */}}
{{- define "cni-shim.onNode" -}}
{{- $runsPlugins := or .Values.trial .Values.heal.enabled -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: CNI_SHIM_ROOT
    value: /host
  # Empty means the usual choice. k3s without flannel needs /opt/cni/bin.
  - name: CNI_SHIM_DIR
    value: {{ .Values.stableDir | default "" | quote }}
securityContext:
  runAsUser: 0
  runAsGroup: 0
  capabilities:
    drop: [ALL]
    add:
      - SYS_CHROOT
      - DAC_OVERRIDE
      {{- if $runsPlugins }}
      - SYS_ADMIN
      - NET_ADMIN
      - NET_RAW
      {{- end }}
      {{- if .Values.heal.enabled }}
      - SYS_PTRACE
      {{- end }}
  {{- if not $runsPlugins }}
  {{- /* Kubernetes does not take this together with SYS_ADMIN. */}}
  allowPrivilegeEscalation: false
  {{- else if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
  appArmorProfile:
    type: Unconfined
  {{- end }}
  readOnlyRootFilesystem: true
  seccompProfile:
    type: RuntimeDefault
  seLinuxOptions:
    type: spc_t
resources:
  {{- toYaml .Values.resources | nindent 2 }}
volumeMounts:
  - name: host
    mountPath: /host
    mountPropagation: HostToContainer
{{- end }}
