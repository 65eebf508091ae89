apiVersion: v2
name: fp8d
description: An FP8 quantization service
version: 0.1.0
appVersion: 0.1.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
