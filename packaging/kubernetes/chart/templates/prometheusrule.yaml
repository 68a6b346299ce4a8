{{- if .Values.metrics.alerts -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "cni-shim.monitoringMetadata" . | nindent 2 }}
spec:
  {{- $daemonSet := printf "daemonset=%q" .Release.Name }}
  {{- .Files.Get "alerts.yaml" | replace `daemonset="cni-shim"` $daemonSet | nindent 2 }}
{{- end }}
