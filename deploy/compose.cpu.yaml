# Goes after compose.yaml, on a machine with no GPU.
services:
  fp8d:
    image: fp8d:cpu
    build:
      args: {VARIANT: cpu}
    command: [--allow_unauthenticated, --device=cpu, --shutdown_grace=30s]
    deploy: !reset null
