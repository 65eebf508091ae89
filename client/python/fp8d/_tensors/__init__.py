"""Tensors as the client holds them, with their types on the wire. Nothing here makes a call.

Start at `types`. `frameworks` converts from and to NumPy and PyTorch, `formats` decodes FP8, and
`enums` names the proto's choices.
"""
