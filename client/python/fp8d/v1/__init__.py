"""The fp8d.v1 messages and gRPC stub, made by tools/generate_python_stubs.sh."""
