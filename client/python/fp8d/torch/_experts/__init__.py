"""The stacked experts of transformers' mixture-of-experts models, as one block of the engine.

variants  which modules compute what the kernels do, and why the others stay wide
binding   runs a module's passes
module    the class that `convert` gives to it
loading   makes its stacks from an FP8 checkpoint
"""
