"""What the tests of mixture-of-experts models share."""

import copy
import json

import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fp8d.torch
from torch_testing import random

RECIPES = ["delayed", "tensorwise", "blockwise"]
COUNT, WIDTH, HIDDEN = 5, 96, 48
# Two layers in a row, with gradients in E5M2.
NEAR = 16


def randomized(module, device, dtype=torch.float32):
    with torch.no_grad():
        for seed, p in enumerate(module.parameters()):
            p.copy_(random(*p.shape, seed=10 + seed) * p.shape[-1] ** -0.5)
    return module.to(device, dtype)


def experts(device, dtype=torch.float32, count=COUNT, width=WIDTH, hidden=HIDDEN, **options):
    sizes = {"num_experts": count, "hidden_size": width, "moe_intermediate_size": hidden}
    config = transformers.Qwen3MoeConfig(experts_implementation="eager", **sizes, **options)
    return randomized(Qwen3MoeExperts(config), device, dtype)


def pair(device, dtype=torch.float32, recipe="delayed", **options):
    plain = experts(device, dtype, **options)
    return fp8d.torch.convert(copy.deepcopy(plain), recipe=recipe), plain


def batch(device, dtype=torch.float32, tokens=70, top_k=2, count=COUNT, width=WIDTH, seed=1):
    """An input, each token's experts, and their weights."""
    weights, choices = random(tokens, count, seed=seed + 1).softmax(-1).topk(top_k)
    x = random(tokens, width, seed=seed)
    return x.to(device, dtype), choices.to(device), weights.to(device, dtype)


def results(module, x, choices, weights, forward=None):
    """The output, and the gradients of the input, the router's weights and each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = (module if forward is None else forward)(x, choices, weights)
    inputs = [x, weights, *(p for p in module.parameters() if p.requires_grad)]
    return [y, *torch.autograd.grad(y, inputs, random(*y.shape, seed=7).to(y))]


def tied(model):
    return fp8d.torch.tie(model, torch.optim.SGD(model.parameters()))


def histories(tie):
    slots = json.loads(tie.state_dict()["session"])["slots"]
    return {name: slot["history"] for name, slot in slots.items()}


def moe(device, family="qwen3_moe", dtype=torch.float32, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    sizes |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "vocab_size": 64}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = transformers.AutoConfig.for_model(family, **sizes | ids | options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device, dtype).train()


def tokens(device, seed=1, length=12):
    return torch.randint(1, 64, (3, length), generator=torch.Generator().manual_seed(seed)).to(
        device
    )


def gradients(model, ids, **options):
    """The loss, and the gradient of each parameter that gets one."""
    model.zero_grad()
    loss = model(ids, labels=ids, use_cache=False, **options).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def experts_rows(model):
    return [row for row in fp8d.torch.report(model) if "experts" in row.name.split(".")[-3:]]
