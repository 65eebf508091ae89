"""Gets a call's items to one server and back: over gRPC, shared memory or CUDA IPC.

Start at `server_binding`, which chooses between `network` (messages, and chunks over `stripes`) and
`shared_call` (memory from an `arena`). Each is a `tensor_codec` to the items, and sends requests
through a `retrying_channel`, over a `connection`. `scope` holds deadlines and cancellation.
"""
