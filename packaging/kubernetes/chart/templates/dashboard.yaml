{{- if .Values.metrics.dashboard -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cni-shim.monitoringMetadata" . | nindent 2 }}
    # Grafana's sidecar loads the ConfigMaps that have this label.
    {{- if not (hasKey (.Values.metrics.labels | default dict) "grafana_dashboard") }}
    grafana_dashboard: "1"
    {{- end }}
data:
  cni-shim.json: |
    {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
