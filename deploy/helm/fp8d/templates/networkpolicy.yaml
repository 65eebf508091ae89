{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fp8d.selector" . | nindent 6 }}
  # The server opens no connections. Probes come from the node, which no policy shuts out.
  policyTypes: [Ingress, Egress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - ports: [{port: 50051}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9464}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
