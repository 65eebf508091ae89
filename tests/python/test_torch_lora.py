"""LoRA adapters of peft, inside fused blocks and over frozen FP8 weights."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

from fp8d.torch import convert, report
from test_torch_fusion import EXACT, autograd_nodes, build, layers_of, results, settle, tokens
from test_torch_replay import replays
from torch_testing import RECIPES, assert_near, assert_same, needs_engine, needs_gpu, random

pytestmark = [needs_engine, pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:a frozen")]


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(0)
    options = {"r": 16, "lora_alpha": 24, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


def pair(family, device, dtype=torch.float32, recipe="bf16", frozen="keep", **options):
    plain = adapted(build(family, device, dtype), **options)
    return convert(copy.deepcopy(plain), recipe=recipe, frozen=frozen), plain


@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma3", "gpt2"])
def test_fused_adapters_compute_what_pefts_do(device, family, rank):
    model, plain = pair(family, device, r=rank, lora_alpha=1.5 * rank)
    with replays() as seen:
        for _ in range(3):
            assert_near(results(model), results(plain), EXACT - 2)
    assert len(seen) == 2
    assert all(row.fused and not row.reason for row in report(model) if row.recipe)
    nodes = autograd_nodes(layers_of(model)[1], lambda: results(model))
    assert nodes["_BlockBackward"] == 3
    assert not nodes["MmBackward"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_fusing_adapters_adds_no_error(device, recipe):
    exact = adapted(build("llama", device))
    expected, errors = results(exact), []
    for fuse in (True, False):
        model = convert(copy.deepcopy(exact).bfloat16(), recipe=recipe, fuse=fuse, frozen="fp8")
        pairs = zip(results(model), expected, strict=True)
        errors.append(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).mean())
    assert errors[0] < 1.15 * errors[1]


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["k_proj", "up_proj"], ["down_proj"]])
@pytest.mark.parametrize("trainable_base", [False, True])
def test_some_layers_have_adapters(device, targets, trainable_base):
    model, plain = pair("llama", device, targets=targets)
    for each in (model, plain) if trainable_base else ():
        each.requires_grad_()
    assert_near(results(model), results(plain), EXACT - 2)


def test_fp32_adapters_on_a_bf16_base(device):
    model, plain = pair("llama", device, torch.bfloat16)
    found = results(model)
    assert {gradient.dtype for gradient in found[1:]} == {torch.float32}
    assert_near(found, results(plain), 22)


def test_a_large_residual_does_not_erase_a_small_adapter(device):
    model, plain = pair("llama", device, torch.bfloat16, targets=["down_proj"], lora_alpha=1)
    x = 64 * random(8, 64, 128, device=device, dtype=torch.bfloat16)
    effects = []
    for each in (model, plain.float()):
        inner = each.base_model.model.model
        tables = inner.rotary_emb(x := x.to(inner.dtype), torch.arange(64, device=device)[None])
        with each.disable_adapter():
            without = inner.layers[0](x, position_embeddings=tables).float()
        effects.append(
            (inner.layers[0](x, position_embeddings=tables) - without).detach().flatten()
        )
    assert effects[1].abs().mean() < 0.05
    assert 0.85 < torch.dot(*effects) / effects[1].square().sum() < 1.15


@needs_gpu
@pytest.mark.parametrize("length", [2048, 2037])
def test_real_sizes_and_a_cuda_graph(length):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.02}
    plain = adapted(build("llama", "cuda", torch.bfloat16, mlp_bias=False, **sizes), lora_alpha=4)
    x = random(4, length, 1024, device="cuda", dtype=torch.bfloat16)
    tables = plain.model.model.rotary_emb(x, torch.arange(length, device="cuda")[None])

    def gradients(model):
        dtype, layer = model.dtype, model.model.model.layers[0]
        y = layer(x.to(dtype), position_embeddings=tuple(table.to(dtype) for table in tables))
        adapters = [p for p in layer.parameters() if p.requires_grad]
        return torch.autograd.grad(y, adapters, x.flip(0).to(dtype))

    expected = gradients(copy.deepcopy(plain).float())
    assert_near(gradients(convert(copy.deepcopy(plain), recipe="bf16")), expected, 30)
    model = convert(plain, recipe="tensorwise", frozen="fp8", sample_every=1)
    # PyTorch needs a warm-up off the default stream, in case anything keeps its autograd graph.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert_near(found := gradients(model), expected, 15)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = gradients(model)
    graph.replay()
    assert_near(captured, found, 20)


def test_an_adapter_that_no_loss_uses_gets_no_gradient(device):
    names = []
    for model in pair("llama", device):
        model(tokens(model, 2, 9), use_cache=True).past_key_values.layers[1].keys.sum().backward()
        names.append([name for name, p in model.named_parameters() if p.grad is not None])
    assert names[0] == names[1]


def _add_second(model):
    torch.manual_seed(1)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def _each(change):
    return lambda model: [change(m) for m in model.modules() if hasattr(m, "lora_A")]


CHANGES = {
    "scale": _each(lambda layer: layer.scale_layer(0.3)),
    "disable": lambda model: model.base_model.disable_adapter_layers(),
    "merge": lambda model: model.merge_adapter(),
    "switch": lambda model: (_add_second(model), model.set_adapter("second")),
    "both": lambda model: (_add_second(model), model.base_model.set_adapter(["default", "second"])),
    "hook": _each(lambda m: m.lora_A["default"].register_forward_hook(lambda *args: -args[2])),
    "other A": _each(lambda m: m.lora_dropout.update({"default": nn.Tanh()})),
    "unload": lambda model: model.unload(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts(device, change):
    model, plain = pair("llama", device)
    settle(model)
    for each in (model, plain):
        CHANGES[change](each)
        each.enable_input_require_grads()
    for _ in range(3):
        assert_near(results(model), results(plain), EXACT - 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "a variant"),
        ({"lora_dropout": 0.2}, "dropout"),
        ({"lora_bias": True}, "a bias"),
    ],
)
def test_other_adapters_run_unfused_beside_the_rest(device, options, cause):
    found = []
    for each in (models := pair("llama", device, targets=["q_proj", "up_proj"], **options)):
        torch.manual_seed(0)
        found.append(results(each))
    assert_near(*found, EXACT - 2)
    rows = {row.name.partition("layers.0.")[2]: row for row in report(models[0])}
    assert rows["self_attn.o_proj"].fused
    assert not rows["self_attn.q_proj.base_layer"].fused
    assert cause in rows["self_attn.q_proj.base_layer"].reason


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_order_of_convert_and_lora_changes_no_bit(device, family):
    base = build(family, device, torch.bfloat16, attn_implementation="eager")
    after = convert(adapted(copy.deepcopy(base)), frozen="fp8")
    before = adapted(convert(base, frozen="fp8"))
    assert_same(results(before), results(after))
    for model in (before, after):
        assert all(row.frozen for row in report(model) if row.recipe)
        assert not any(row.recipe for row in report(model) if "lora_" in row.name)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_reference_has_the_policys_numerics(device, recipe):
    base = build("llama", device, torch.bfloat16, attn_implementation="eager")
    policy = convert(
        adapted(copy.deepcopy(base), init_lora_weights=True), None, recipe, frozen="fp8"
    )
    x = tokens(policy, 3, 19)
    logits = policy(x).logits
    with torch.no_grad(), policy.disable_adapter():
        assert_same(policy(x).logits, logits)
    policy = convert(copy.deepcopy(base), recipe="tensorwise")
    reference = convert(base.requires_grad_(False), recipe="tensorwise", frozen="fp8").eval()
    logits = policy(x).logits
    with torch.no_grad():
        assert_same(reference(x).logits, logits)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merging_keeps_a_small_adapter(device, family, safe, tmp_path):
    model, _ = pair(family, device, recipe="delayed", frozen="fp8", lora_alpha=0.2)
    x, wide = tokens(model, 3, 19), copy.deepcopy(model)
    with wide.disable_adapter():
        base = wide(x).logits
    effect = wide(x).logits - base
    merged = model.merge_and_unload(safe_merge=safe)
    assert_near([merged(x).logits - base], [effect], 40)
    assert all("written" in row.reason for row in report(merged) if row.name != "lm_head")
    merged.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert_near([loaded(x).logits - base], [effect], 40)


def test_saving_adapters_widens_nothing(device, tmp_path, monkeypatch):
    model, plain = pair("llama", device, recipe="delayed", frozen="fp8")
    with monkeypatch.context() as patch:
        patch.delattr("fp8d.torch._frozen.weight.Stored.values")
        model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build("llama", device), tmp_path)
    assert_same(loaded(tokens(plain, 2, 9)).logits, plain(tokens(plain, 2, 9)).logits)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_same_bits(device, reentrant):
    model = adapted(build("llama", device, torch.bfloat16, attn_implementation="eager"))
    expected = results(convert(model, frozen="fp8"))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(model), expected)
