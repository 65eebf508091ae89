{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "fp8d.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* The operator names the job after the service. Each release alerts on its own pods. */}}
  {{- $own := printf "job=%q, namespace=%q" (include "fp8d.name" .) .Release.Namespace }}
  {{- .Files.Get "monitoring/alerts.yaml" | replace "job=\"fp8d\"" $own | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  fp8d.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
