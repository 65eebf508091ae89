"""The transformer layers of transformers that are fused.

To add a family, name its layer here and in tests/python/test_torch_fusion.py. Its `forward`, and
those of its attention and its MLP, must not write in place to a tensor that they gave to a child.
"""

from __future__ import annotations

LAYERS = {
    "gemma2": "Gemma2DecoderLayer",
    "gemma3": "Gemma3DecoderLayer",
    "gpt2": "GPT2Block",
    "llama": "LlamaDecoderLayer",
    "mistral": "MistralDecoderLayer",
    "mixtral": "MixtralDecoderLayer",
    "olmoe": "OlmoeDecoderLayer",
    "phi3": "Phi3DecoderLayer",
    "qwen2": "Qwen2DecoderLayer",
    "qwen2_moe": "Qwen2MoeDecoderLayer",
    "qwen3": "Qwen3DecoderLayer",
    "qwen3_moe": "Qwen3MoeDecoderLayer",
    "vit": "ViTLayer",
}
# Layers that always get the same input. A call of the first computes them all.
QKV = ("q_proj", "k_proj", "v_proj")
# The names that an attention's `forward` has for these, in its module.
ROPE = "apply_rotary_pos_emb"
ATTENTION_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"

_KNOWN = {(f"transformers.models.{key}.modeling_{key}", name) for key, name in LAYERS.items()}


def base_of(kind: type) -> type | None:
    """The class above that `kind` is or derives from, as the classes of `fully_shard` do."""
    return next((base for base in kind.__mro__ if (base.__module__, base.__name__) in _KNOWN), None)


class FusedLayer:
    """Marks the classes that `convert` gives to transformer layers."""

    _plain_class: type
