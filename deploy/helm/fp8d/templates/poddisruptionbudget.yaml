apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "fp8d.selector" . | nindent 6 }}
