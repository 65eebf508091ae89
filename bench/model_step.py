"""A whole training step of an unmodified model of transformers, with random weights."""

from __future__ import annotations

import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fp8d.torch
from bench import contenders
from bench.contenders import Contender

# The first that matches a kernel's name counts. Inductor names its kernels after their neighbours.
KINDS = {
    "Attention": "^(?!triton_).*(sdpa|flash|fmha|cudnn)",
    "Products": "nvjet|gemm|cutlass|xmma|GroupedMatmul",
    "Optimizer": "multi_tensor_apply",
    "Rest": "",
}


class Shape(NamedTuple):
    name: str
    family: str
    batch: int
    context: int
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    # With a rank, only bf16 LoRA adapters on all the projections train.
    lora_rank: int = 0
    # With experts, `hidden` is each one's.
    experts: int = 0
    top_k: int = 0


# A deep model keeps a share of its layers and of its vocabulary, so that it fits one GPU.
SHAPES = {
    "cuda": [
        Shape("Llama-3-8B, a quarter", "llama", 2, 4096, 8, 4096, 14336, 32, 8, 128, 32000, False),
        Shape("Llama-3.2-1B", "llama", 4, 2048, 16, 2048, 8192, 32, 8, 64, 128256, True),
        Shape("Qwen3-0.6B", "qwen3", 4, 2048, 28, 1024, 3072, 16, 8, 128, 151936, True),
    ],
    "cpu": [Shape("A tiny Qwen3", "qwen3", 2, 64, 2, 128, 256, 4, 2, 32, 256, True)],
}
_QWEN3_MOE = (
    "Qwen3-30B-A3B, a sixteenth",
    "qwen3_moe",
    4,
    4096,
    3,
    2048,
    768,
    32,
    4,
    128,
    9472,
    False,
)
MOE_SHAPES = {
    "cuda": Shape(*_QWEN3_MOE, experts=128, top_k=8),
    "cpu": SHAPES["cpu"][0]._replace(
        name="A tiny Qwen3-MoE", family="qwen3_moe", experts=4, top_k=2
    ),
}


def _backend(device: str) -> str:
    """Inductor's C++ would take the CPU's small form minutes to compile."""
    return "inductor" if device == "cuda" else "aot_eager"


@functools.cache
def _compiled_loss(device: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(hidden, weight).float(), targets)

    return torch.compile(loss, backend=_backend(device))


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """One compiled bf16 function for every contender and any number of tokens."""
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    for tensor in (hidden, targets):
        torch._dynamo.mark_dynamic(tensor, 0)
    torch._dynamo.mark_static(hidden, 1)
    return _compiled_loss(hidden.device.type)(hidden, weight, targets)


def compile_head(shape: Shape, device: str) -> None:
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": device}
    hidden = torch.zeros(shape.batch, shape.context, shape.width, **options, requires_grad=True)
    weight = torch.nn.Parameter(torch.zeros(shape.vocabulary, shape.width, **options))
    weight.requires_grad_(not shape.lora_rank)
    targets = torch.zeros(hidden.shape[:2], dtype=torch.int64, device=device)
    torch.autograd.backward(head_loss(hidden * 1, weight, targets))


def _allocated(device: str) -> int:
    return torch.cuda.memory_allocated() if device == "cuda" else 0


class ModelStep:
    """With SDPA and fused AdamW. A compiled contender has each decoder layer compiled.

    Attributes:
        weights_share: On a GPU, the memory of the converted weights, over what it was before.
    """

    def __init__(self, contender: Contender, shape: Shape, device: str) -> None:
        import transformers

        of_experts = {
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "moe_intermediate_size": shape.hidden,
            "norm_topk_prob": True,
        }
        config = transformers.AutoConfig.for_model(
            shape.family,
            num_hidden_layers=shape.layers,
            hidden_size=shape.width,
            intermediate_size=shape.hidden,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            head_dim=shape.head_size,
            vocab_size=shape.vocabulary,
            tie_word_embeddings=shape.tied,
            max_position_embeddings=shape.context,
            use_cache=False,
            **(of_experts if shape.experts else {}),
        )
        torch.manual_seed(0)
        with torch.device(device):
            models: Any = transformers.AutoModelForCausalLM
            self._model = model = models.from_config(config, dtype=torch.bfloat16).train()
            self._tokens = torch.randint(shape.vocabulary, (shape.batch, shape.context + 1))
        self._shape, self._device = shape, device
        if shape.lora_rank:
            import peft

            lora = peft.LoraConfig(r=shape.lora_rank, lora_alpha=32, target_modules="all-linear")
            peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
        chosen = re.compile(r".*(_proj|base_layer|experts)").fullmatch
        wide = sum(
            p.nbytes for n, m in model.named_modules() if chosen(n) for p in m.parameters(False)
        )
        before = _allocated(device)
        contenders.convert(contender, model, device, chosen=lambda _, name: bool(chosen(name)))
        self.weights_share = 1 + (_allocated(device) - before) / wide if before else None
        for layer in model.model.layers if contender.compiled else ():
            layer.compile(backend=_backend(device), dynamic=False)
        # The rate leaves the weights as they are, so that every step has the same gradients.
        self._optimizer = torch.optim.AdamW(model.parameters(), 1e-12, fused=True)

    def _passes(self, context: int) -> None:
        inputs, targets = self._tokens[:, :context], self._tokens[:, 1 : context + 1]
        hidden = self._model.model(inputs).last_hidden_state
        torch.autograd.backward(head_loss(hidden, self._model.lm_head.weight, targets.contiguous()))

    def _update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    def seconds(self, contexts: Iterable[int]) -> float:
        """The wall time of a step with each of these lengths, with one wait at the end."""
        contenders.synchronize(self._device)
        start = time.perf_counter()
        for context in contexts:
            self._passes(context)
            self._update()
        contenders.synchronize(self._device)
        return time.perf_counter() - start

    def sample_every(self, passes: int) -> None:
        fp8d.torch.convert(self._model, recipe={}, sample_every=passes)

    def first_gradient(self) -> Tensor:
        """Part of the gradient that has come through the most layers, from one step."""
        self._passes(self._shape.context)
        layer = self._model.model.layers[0].self_attn.v_proj
        # With LoRA that is B, since A gets no gradient while B is zero.
        gradient: Tensor = [p.grad for p in layer.parameters() if p.requires_grad][-1][:64]
        gradient = gradient.float().cpu()
        self._update()
        return gradient

    def kernel_seconds(self) -> Counter[str]:
        """One step's time on the GPU, by each kernel's name."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.seconds([self._shape.context])
        return Counter({e.key: e.self_device_time_total / 1e6 for e in profile.key_averages()})


def by_kind(kernels: Counter[str]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for name, seconds in kernels.items():
        totals[next(kind for kind, names in KINDS.items() if re.search(names, name))] += seconds
    return totals
