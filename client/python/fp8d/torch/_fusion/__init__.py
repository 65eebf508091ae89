"""Fuses the norms, activations, RoPE and residual adds of transformers' models into FP8 layers.

Nothing here restates a model. A transformer layer's own `forward` runs, and so do its attention's
and its MLP's, but they see stand-ins for their children. A stand-in returns a deferred value, and
a chain of those runs as one block of the engine once its result is needed. A child that cannot be
fused is simply called. Each call looks for changes, after which all this is decided anew.

    families           which classes are run in this way
    lora               which adapters a block can compute
    roles              what becomes of each child, or why it runs unfused
    deferred           the values, and the blocks that compute them
    stand_ins          what makes those values
    snapshot           finds changes
    tape, replays      what a forward came down to, so that later calls need not run it
    transformer_layer  keeps the stand-ins up to date, and runs the layer with them
    classes            what `convert` gives to the modules

Only the first three may be imported where the package fp8d_engine is missing.
"""
