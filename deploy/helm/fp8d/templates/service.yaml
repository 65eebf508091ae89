apiVersion: v1
kind: Service
metadata:
  {{- include "fp8d.metadata" . | nindent 2 }}
spec:
  # Clients pick a replica themselves, since only one knows a session.
  clusterIP: None
  # A draining replica fails its probes, but its sessions must still find it.
  publishNotReadyAddresses: true
  selector:
    {{- include "fp8d.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
