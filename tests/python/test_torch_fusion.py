"""Models of transformers, whose norms, activations, RoPE and residual adds are fused."""

import collections
import copy
import json
import warnings
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama

import fp8d
import torch_testing
from fp8d.torch import NormMLP, convert, report, tie
from fp8d.torch._equivalence import proofs
from fp8d.torch._fusion import families
from torch_testing import RECIPES, assert_near, assert_same, needs_engine, random

pytestmark = needs_engine

HEADS = {"num_key_value_heads": 2, "head_dim": 32}
# Each token goes to every expert, so that rounding cannot change its route.
MIXTURE = HEADS | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": HEADS | {"attention_bias": True, "mlp_bias": True},
    "mistral": HEADS | {"sliding_window": 8},
    "qwen2": HEADS,
    "qwen3": HEADS,
    "qwen3_moe": MIXTURE,
    "qwen2_moe": MIXTURE | {"shared_expert_intermediate_size": 64},
    "mixtral": MIXTURE | {"num_local_experts": 2},
    "olmoe": MIXTURE,
    "phi3": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "gemma2": HEADS | {"sliding_window": 8, "query_pre_attn_scalar": 32},
    "gemma3": HEADS | {"sliding_window": 8, "query_pre_attn_scalar": 32},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "vit": {"image_size": 16, "patch_size": 4},
}
MIXTURES = [family for family, options in FAMILIES.items() if "num_experts" in options]
# With the recipe bf16, only rounding sets a converted model apart from the plain one.
EXACT = 32


def build(family, device, dtype=torch.float32, **options):
    """Its vectors are random too, so that none can be left out unseen."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 64, "initializer_range": 0.06}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    name = family.replace("gemma3", "gemma3_text")
    config = transformers.AutoConfig.for_model(name, **sizes | tokens | FAMILIES[family] | options)
    auto = transformers.AutoModel if family == "vit" else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for vector in (p for p in model.parameters() if p.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    return model.to(device, dtype).train()


def pair(family, device, dtype=torch.float32, recipe="bf16", **options):
    plain = build(family, device, dtype, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*leaves experts wide.*not bf16")
        return convert(copy.deepcopy(plain), recipe=recipe), plain


def tokens(model, *shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(model.device)


def results(model, **inputs):
    """The output, and the gradients. Those of k's bias are only rounding, so they are left out."""
    if isinstance(model, transformers.ViTModel):
        y = model(random(3, 3, 16, 16, device=model.device, dtype=model.dtype))[0]
    else:
        y = model(tokens(model, 3, 19), **inputs).logits
    model.zero_grad()
    y.backward(random(*y.shape, seed=2).to(y))
    named = model.named_parameters()
    return [y, *(p.grad for name, p in named if p.grad is not None and "k_proj.bias" not in name)]


def settle(model, **inputs):
    """After this, such a call is replayed."""
    for _ in range(2):
        results(model, **inputs)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, families.FusedLayer)]


def autograd_nodes(layer, run):
    """The operations between a layer's input and its output, counted by name."""
    ends = []
    with layer.register_forward_hook(lambda _, args, y: ends.extend([args[0], y])):
        run()
    seen, queue = {None, ends[0].grad_fn}, [ends[1].grad_fn]
    for node in queue:
        fresh = {source for source, _ in node.next_functions} - seen
        seen |= fresh
        queue += fresh
    return collections.Counter(node.name().removesuffix("0") for node in queue)


def test_every_family_is_tested():
    assert FAMILIES.keys() == families.LAYERS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_computes_what_the_plain_one_does(device, family):
    model, plain = pair(family, device)
    assert_near(results(model), results(plain), EXACT)
    with torch.inference_mode():
        x = random(1, 3, 16, 16, device=device) if family == "vit" else tokens(model, 1, 5)
        assert_near([model.eval()(x)[0]], [plain.eval()(x)[0]], EXACT)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert [type(m).__name__ for m in model.modules()] == [
        type(m).__name__ for m in plain.modules()
    ]


@pytest.mark.parametrize("family", MIXTURES)
def test_only_attention_and_the_router_are_left_in_a_mixture(device, family):
    model, _ = pair(family, device, torch.bfloat16, "delayed")
    rows = [row for row in report(model) if row.recipe and "shared_expert" not in row.name]
    assert [(row.fused, row.reason) for row in rows] == [(True, "")] * 2 * 5
    nodes = autograd_nodes(layers_of(model)[1], lambda: results(model, use_cache=False))
    assert nodes["_RopeBackward"] == 1
    assert not nodes["RsqrtBackward"]
    assert nodes["SiluBackward"] == (family == "qwen2_moe")  # Its shared expert's.
    assert (
        model.model.norm(random(2, 128).to(device, model.dtype)).grad_fn.name() == "_BlockBackward"
    )


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_nothing_but_attention_is_left_to_pytorch(device, family):
    model, _ = pair(family, device, torch.bfloat16)
    assert all(row.fused and not row.reason for row in report(model) if "layer" in row.name)
    nodes = autograd_nodes(layers_of(model)[1], lambda: results(model, use_cache=False))
    assert nodes["_BlockBackward"] == 3
    assert nodes["_RopeBackward"] == (family not in ("gpt2", "vit"))
    unfused = "Rsqrt|LayerNorm|Silu|Gelu|Tanh|Neg|Cat"
    assert not [name for name in nodes if any(part in name for part in unfused.split("|"))]
    assert family.startswith("gemma") or not nodes["AddBackward"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma3", "gpt2"])
def test_fusing_adds_no_error_under_any_recipe(device, family, recipe):
    exact = build(family, device)
    expected = results(exact)
    errors = []
    for fuse in (True, False):
        model = convert(copy.deepcopy(exact).bfloat16(), recipe=recipe, fuse=fuse)
        scaling = tie(model, torch.optim.SGD(model.parameters()))
        results(model)
        scaling.step()
        pairs = zip(results(model), expected, strict=True)
        errors.append(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]))
    assert errors[0].mean() < 1.15 * errors[1].mean()
    assert errors[0].max() < 1.5 * errors[1].max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt2"])
def test_autocast_over_fp32_weights(device, family, dtype):
    model, plain = pair(family, device)
    with torch.autocast(torch.device(device).type, dtype):
        found, expected = results(model), results(plain)
        streams = model(tokens(model, 1, 4), output_hidden_states=True).hidden_states
    assert_near(found, expected, 24)
    assert {stream.dtype for stream in streams} == {torch.float32}


@pytest.mark.parametrize("training", [True, False])
def test_each_layer_keeps_its_own_slots(device, training):
    histories = []
    for fuse in (True, False):
        model = convert(build("qwen3", device), fuse=fuse).train(training)
        scaling = tie(model, torch.optim.SGD(model.parameters()))
        results(model)
        scaling.step()
        slots = json.loads(scaling.state_dict()["session"])["slots"]
        histories.append({name: slot["history"] for name, slot in slots.items()})
    assert len(histories[0]) == 2 * 7 * 3
    torch.testing.assert_close(*histories, rtol=0.3, atol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_final_norm_is_fused_until_it_changes(device, family):
    model, plain = pair(family, device)
    x = random(2, 5, 128, device=device).requires_grad_()
    assert model.model.norm(x).grad_fn.name() == "_BlockBackward"
    assert_near(
        torch_testing.results(model.model.norm, x), torch_testing.results(plain.model.norm, x), 100
    )
    with mock.patch.object(type(plain.model.norm), "forward", lambda _, x: 2 * x):
        assert_same(model.model.norm(x), 2 * x)
    assert vars(copy.deepcopy(model).model.norm).keys() == vars(plain.model.norm).keys()


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_no_cast_is_saved_for_backward(device, recipe):
    model, _ = pair("llama", device, torch.bfloat16, recipe)
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(tokens(model, 4, 32))
    # Each layer's gate and up in bf16, its norms' moments, and a few scalars for each projection.
    known = 2 * 2 * (4 * 32) * (256 * 2 + 16)
    assert 0 < sum(t.nbytes for t in saved if t.dtype == torch.uint8) - known <= 2 * 7 * 256


def test_the_guard_watches_a_fused_block(device):
    model, plain = pair("qwen3", device, torch.bfloat16, "delayed")
    scaling = tie(model, torch.optim.SGD(model.parameters()))
    results(model)
    scaling.step()
    for each in (model, plain):
        each.model.layers[0].post_attention_layernorm.weight.data *= 8
        each.model.layers[1].self_attn.v_proj.weight.data *= 8
    assert_near(results(model), results(plain), 8)
    assert sum(row.recasts for row in report(model)) > 0
    assert sum(row.clipped for row in report(model)) == 0


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3"])
def test_masks_and_packed_sequences(device, family, attention):
    model, plain = pair(family, device, attn_implementation=attention)
    mask = torch.ones(3, 19, device=device)
    mask[0, 12:] = 0
    positions = torch.stack([torch.arange(19, device=device) % length for length in (7, 19, 10)])
    for inputs in ({"attention_mask": mask}, {"position_ids": positions, "use_cache": False}):
        assert_near(results(model, **inputs), results(plain, **inputs), EXACT)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
def test_generating_with_a_cache(device, family):
    model, plain = (each.eval() for each in pair(family, device))
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = model.generate(tokens(model, 2, 5), min_new_tokens=6, max_new_tokens=6, **options)
    expected = plain(found.sequences).logits[:, 4:-1]
    assert_near([torch.stack(found.logits, 1)], [expected], EXACT)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_bits(device, reentrant):
    model, _ = pair("qwen3", device, torch.bfloat16, "delayed", attn_implementation="eager")
    expected = results(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mock.patch.dict(proofs._PROVEN, clear=True):
        assert_same(results(model), expected)


@pytest.mark.parametrize("name", ["mlp", "self_attn", "self_attn.q_proj", "input_layernorm"])
def test_a_hook_may_come_or_go_before_a_checkpointed_backward(device, name):
    gradients = []
    for model in pair("llama", device):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        child, x = model.model.layers[1].get_submodule(name), tokens(model, 2, 9)
        with child.register_forward_hook(lambda *_: None):
            loss = model(x, labels=x).loss
        loss = loss + model(x + 0, labels=x).loss
        with child.register_forward_hook(lambda *_: None):
            loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.ndim == 2])
    assert_near(*gradients, EXACT)


@pytest.mark.parametrize("part", ["keys", "values"])
def test_what_the_loss_does_not_use_gets_no_gradient(device, part):
    gradients = []
    for model in pair("qwen3", device):
        cache = model(tokens(model, 2, 9), use_cache=True).past_key_values
        getattr(cache.layers[1], part).square().sum().backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    assert gradients[0].keys() == gradients[1].keys()
    assert_near(gradients[0].values(), gradients[1].values(), EXACT)


def test_fp32_norms_in_a_bf16_model_keep_the_caches_type(device):
    keys = []
    for model in pair("qwen3", device, torch.bfloat16):
        model.model.layers[0].self_attn.k_norm.float()
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            keys.append(model(tokens(model, 2, 9)).past_key_values.layers[0].keys)
    assert_near(keys[:1], keys[1:], EXACT)


def test_a_subclass_is_fused_unless_it_has_its_own_forward(device):
    class Same(modeling_llama.LlamaDecoderLayer):
        pass

    class Other(Same):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    plain = build("llama", device)
    plain.model.layers[0].__class__, plain.model.layers[1].__class__ = Same, Other
    model = convert(copy.deepcopy(plain), recipe="bf16")
    assert_near(results(model), results(plain), EXACT)
    found = {(row.fused, row.reason) for row in report(model) if row.recipe}
    assert found == {(True, ""), (False, "unfused: Other.forward has been replaced")}


def test_deleting_a_model_frees_its_weights_at_once(device):
    model, _ = pair("llama", device)
    settle(model)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    assert not any(weight() is not None for weight in weights)


def test_asking_for_attention_weights_leaves_it_fused(device):
    model, plain = pair("llama", device, attn_implementation="eager")
    asked = {"output_attentions": True, "output_hidden_states": True}
    found, expected = (each(tokens(each, 2, 9), **asked) for each in (model, plain))
    assert_near(
        found.attentions + found.hidden_states, expected.attentions + expected.hidden_states
    )
    assert autograd_nodes(layers_of(model)[0], lambda: results(model))["_RopeBackward"] == 1


def test_an_attention_function_gets_the_real_module(device):
    seen = []

    def attend(module, *args, **kwargs):
        seen.append(module)
        return modeling_llama.eager_attention_forward(module, *args, **kwargs)

    transformers.AttentionInterface.register("watching", attend)
    model, _ = pair("llama", device, attn_implementation="watching")
    results(model)
    assert seen == [layer.self_attn for layer in layers_of(model)]


@pytest.mark.parametrize(
    "frozen", ["embed|norm", "proj", "q_proj|up_proj|k_norm", "embed|layers.0"]
)
def test_frozen_parts(device, frozen):
    model, plain = pair("qwen3", device)
    for each in (model, plain):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen.split("|")))
    assert_near(results(model), results(plain), EXACT)


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "phi3", "gpt2"])
def test_a_hook_on_any_child_acts_and_is_reported(device, family):
    def double(_, args, y):
        assert all(type(x) is torch.Tensor for x in args)
        return (2 * y[0], *y[1:]) if isinstance(y, tuple) else 2 * y

    model, plain = pair(family, device, num_hidden_layers=1)
    layer = layers_of(model)[0]
    prefix = next(name for name, module in model.named_modules() if module is layer)
    for name, child in list(layer.named_modules())[1:]:
        other = plain.get_submodule(f"{prefix}.{name}")
        settle(model)
        with child.register_forward_hook(double), other.register_forward_hook(double):
            assert_near(results(model), results(plain), EXACT - 4)
            assert any(f"{name} has a hook" in row.reason for row in report(model))
    assert all(row.fused for row in report(model) if row.recipe)


class Clamped(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-0.1, 0.1))


CHANGES = {
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
    "layer norm": lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(128)),
    "rms norm": lambda layer: setattr(layer, "input_layernorm", nn.RMSNorm(128)),
    "no norm": lambda layer: setattr(layer, "post_attention_layernorm", nn.Identity()),
    "own norm": lambda layer: setattr(layer, "input_layernorm", Clamped(128)),
    "mish": lambda layer: setattr(layer.mlp, "act_fn", nn.Mish()),
    "gelu": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "wrapped": lambda layer: setattr(
        layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())
    ),
    "other mlp": lambda layer: setattr(layer, "mlp", nn.Tanh()),
    "shared": lambda layer: setattr(layer.self_attn, "v_proj", layer.self_attn.k_proj),
    "parametrized": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.self_attn.k_proj, "weight", nn.Tanh()
    ),
    "own forward": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.sin),
    "compiled": lambda layer: setattr(layer, "mlp", torch.compile(layer.mlp, backend="eager")),
    "scripted": lambda layer: setattr(layer.mlp, "act_fn", torch.jit.script(nn.Softplus())),
    "new weight": lambda layer: setattr(
        layer.mlp.up_proj, "weight", nn.Parameter(layer.mlp.up_proj.weight.flip(0))
    ),
    "no bias": lambda layer: setattr(layer.self_attn.v_proj, "bias", None),
    "frozen": lambda layer: layer.self_attn.requires_grad_(False),
    "attention": lambda layer: setattr(layer.self_attn.config, "_attn_implementation", "eager"),
    "mode": lambda layer: layer.mlp.eval(),
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 0.01),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts(device, change):
    model, plain = pair("llama", device)
    settle(model)
    for each in (model, plain):
        CHANGES[change](each.model.layers[0])
        each.to(device)
    for _ in range(3):
        assert_near(results(model), results(plain), EXACT)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, -k)),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        (nn.functional, "silu", torch.tanh),
        (modeling_llama.LlamaMLP, "__call__", lambda self, x: self.forward(x) / 2),
        (torch, "rsqrt", lambda x: (x + 0.1) ** -0.5),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: self.weight * x.tanh()),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x))),
        (modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, **_: self.mlp(x)),
    ],
)
def test_a_patch_of_transformers_counts_and_is_reported(device, owner, name, patch):
    model, plain = pair("llama", device)
    settle(model)
    with mock.patch.object(owner, name, patch):
        assert_near(results(model), results(plain), EXACT)
        assert all("unfused" in row.reason for row in report(model) if row.recipe)


def test_a_patch_of_dropout_counts(device):
    model, plain = pair("phi3", device)
    settle(model)
    with mock.patch.object(nn.functional, "dropout", lambda x, *_, **__: x / 2):
        assert_near(results(model), results(plain), EXACT)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(transformers.Conv1D, "forward"), (torch, "addmm"), (nn.functional, "linear")],
)
def test_a_patch_of_the_product_is_refused(device, owner, name):
    model, _ = pair("gpt2", device)
    settle(model)
    original = getattr(owner, name)
    with (
        mock.patch.object(owner, name, lambda *args: original(*args) / 2),
        pytest.raises(fp8d.InvalidArgumentError, match="a patch of"),
    ):
        results(model)


@pytest.mark.parametrize("name", ["mlp", "mlp.down_proj", "post_attention_layernorm"])
def test_a_hook_that_another_hook_adds_acts_in_the_same_call(device, name):
    found = []
    for model in pair("llama", device):
        layer = model.model.layers[0]

        def add_hook(*_, layer=layer):
            child = layer.get_submodule(name)
            hook = child.register_forward_hook(lambda _, __, y: (hook.remove(), y / 4)[1])

        layer.self_attn.register_forward_pre_hook(add_hook)
        found.append(results(model))
    assert_near(*found, EXACT)


def test_the_proofs_tell_activations_apart():
    found = {
        name: proofs.of_module(m := ACT2FN[name], type(m)) for name in ACT2FN.keys() - {"xielu"}
    }
    assert {name: proven.name for name, proven in found.items() if proven} == {
        **dict.fromkeys(["silu", "swish"], "silu"),
        **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
        **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
        **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    }


def test_dropout_drops_the_same_values(device):
    found = []
    for each in pair("gpt2", device, resid_pdrop=0.3):
        torch.manual_seed(0)
        found.append(results(each))
    assert_near(*found, EXACT)


def test_siblings_with_different_recipes(device):
    plain = build("llama", device)
    model = convert(copy.deepcopy(plain), recipe="rowwise", filter=lambda _, n: "v_pr" in n)
    convert(model, recipe="tensorwise", filter=lambda _, name: "up_proj" in name)
    convert(model, recipe="bf16")
    assert_near(results(model), results(plain), 14)


def test_heads_that_the_kernel_does_not_take(device):
    model, plain = pair("qwen3", device, head_dim=24)
    assert_near(results(model), results(plain), EXACT)
    assert "heads of 24" in report(model)[0].reason


def test_a_copy_is_plain_and_fuse_false_changes_only_the_layers(device):
    model, plain = pair("llama", device)
    twin = copy.deepcopy(model)
    assert not layers_of(twin)
    assert_same(results(twin)[0], results(plain)[0])
    assert not layers_of(convert(twin, fuse=False))
    assert not any(row.fused for row in report(convert(NormMLP(32, 32), fuse=False)))
    assert all(row.fused for row in report(convert(NormMLP(32, 32))))


def test_it_compiles_with_no_graph_break(device):
    model, plain = pair("qwen3", device)
    for layer in layers_of(model):
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(model, use_cache=False), results(plain), EXACT)


def test_a_second_derivative_is_refused(device):
    model, _ = pair("llama", device)
    loss = model(tokens(model, 1, 4)).logits.sum()
    with pytest.raises(fp8d.InvalidArgumentError, match="create_graph"):
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
