{{- if and .Values.tokens.enabled (not .Values.tokens.existingSecret) }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "fp8d.name" .) }}
{{- $token := dig "data" "token" "" $old | b64dec | default (randAlphaNum 40) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
data:
  # The first is for clients, and the second for the server.
  token: {{ b64enc $token }}
  tokens: {{ printf "default %s\n" $token | b64enc }}
{{- end }}
