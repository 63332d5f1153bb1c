{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "outfall.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      {{- include "outfall.labels" (list . "worker") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      # The alert rules expect this job.
      relabelings: [{ action: replace, targetLabel: job, replacement: outfall }]
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "outfall.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yml" | replace "docs/runbooks.md#" (printf "%s#" .Values.monitoring.runbooksUrl) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outfall.name" . }}-dashboard
  labels: { grafana_dashboard: "1" }
data:
  outfall.json: |
    {{- .Files.Get "files/grafana.json" | nindent 4 }}
{{- end }}
