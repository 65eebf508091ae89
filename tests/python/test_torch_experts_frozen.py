"""Stacks of experts that are kept as FP8 alone, and FP8 checkpoints that have experts."""

import copy
import subprocess

import pytest
import torch
import transformers
from torch import nn

import fp8d
from experts_testing import RECIPES, batch, experts, experts_rows, moe, results, tokens
from fp8d.torch import convert, disabled, load_pretrained, report, revert
from test_torch_experts_models import DEEPSEEK
from test_torch_frozen import edit_tensors
from torch_testing import assert_near, assert_same, needs_engine

pytestmark = needs_engine

WIDTH = 160
EXPERT = "model.layers.1.mlp.experts.2"


def base(device):
    """Its blocks of 128 x 128 are ragged, and its experts differ in size."""
    module = experts(device, torch.bfloat16, width=WIDTH, hidden=80).requires_grad_(False)
    module.down_proj[1] *= 9
    return module


def frozen(device, recipe="delayed"):
    return convert(base(device), recipe=recipe, frozen="fp8")


def passes(module, forward=None):
    return results(module, *batch(module.down_proj.device, torch.bfloat16, width=WIDTH), forward)


@pytest.mark.parametrize("recipe", RECIPES)
def test_freezing_changes_no_bit(device, recipe):
    module, plain = frozen(device, recipe), base(device)
    assert_same(passes(module), passes(convert(base(device), recipe=recipe)))
    assert report(module)[0].frozen
    assert [p.stored.payload.nbytes for p in module.parameters()] == [
        p.numel() for p in plain.parameters()
    ]
    assert_near([p.clone() for p in module.parameters()], list(plain.parameters()), 30)


def test_one_stack_may_train(device):
    both = base(device), base(device)
    for module, how in zip(both, ("fp8", "keep"), strict=True):
        module.down_proj.requires_grad_()
        convert(module, frozen=how)
    assert_same(*map(passes, both))
    assert [type(p) is nn.Parameter for p in both[0].parameters()] == [False, True]


def test_a_stack_with_one_bad_expert_stays_wide(device):
    module = base(device)
    module.down_proj[4, 0, 0] = 1e4
    [row] = report(convert(module, frozen="fp8"))
    assert (row.frozen, "outliers" in row.reason) == (False, True)


def test_its_state_loads_again(device):
    module = frozen(device)
    expected, state = passes(module), module.state_dict()
    assert_same(state, copy.deepcopy(module).cpu().state_dict())
    for values, sign in ((state, 1), (state | {"down_proj": -state["down_proj"]}, -1)):
        module.load_state_dict(values)
        assert report(module)[0].frozen
        assert_near(passes(module), [sign * each for each in expected], 30)


def test_a_write_makes_it_run_wide(device):
    module = frozen(device)
    with pytest.warns(RuntimeWarning, match="written to"):
        module.down_proj[2].mul_(2)
    assert_same(passes(module), passes(copy.deepcopy(module)))
    assert report(convert(module, frozen="fp8"))[0].frozen


def test_moving_keeps_the_bytes(device):
    module = frozen("cpu")
    payload = module.down_proj.stored.payload
    assert report(module.to(device, torch.float32))[0].frozen
    assert_same(module.down_proj.stored.payload.cpu(), payload)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_disabled_and_revert_use_the_frozen_values(device, implementation):
    module = frozen(device, "blockwise")
    module.config._experts_implementation = implementation
    expected = passes(copy.deepcopy(module))
    with disabled(module):
        assert_same(passes(module), expected)
    assert report(module)[0].frozen
    assert_same(passes(revert(module)), expected)
    assert {type(p) for p in module.parameters()} == {nn.Parameter}


def test_it_compiles(device):
    module = frozen(device)
    module.config._experts_implementation = "batched_mm"
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same(passes(module, compiled), passes(module))
    with disabled(module):
        assert_near(passes(module, compiled), passes(module), 35)


@pytest.mark.parametrize(("old", "new"), [("delayed", "blockwise"), ("blockwise", "tensorwise")])
def test_the_recipe_must_match_the_scales(old, new):
    with pytest.raises(fp8d.InvalidArgumentError, match=f"frozen with a scale.*{new}"):
        convert(frozen("cpu", old), recipe={"": new})


@pytest.mark.filterwarnings("ignore:a converted module of experts runs in full")
@pytest.mark.parametrize("pruned", ["hidden", "experts"])
def test_views_of_the_stacks_may_become_the_stacks(device, pruned):
    module = frozen(device)
    plain, (x, choices, weights) = copy.deepcopy(module), batch(device, torch.bfloat16, width=WIDTH)
    for each in (module, plain):
        gate_up, down = each.gate_up_proj[:, 48:112], each.down_proj[:, :, :32]
        if pruned == "experts":
            gate_up, down, each.num_experts = each.gate_up_proj[-2:], each.down_proj[-2:], 2
        each.gate_up_proj, each.down_proj = nn.Parameter(gate_up, False), nn.Parameter(down, False)
    assert_near([module(x, choices % 2, weights)], [plain(x, choices % 2, weights)], 20)


@pytest.fixture
def checkpoint(bin_dir, tmp_path):
    def make(scheme, family="qwen3_moe", hidden=128):
        sizes = {"hidden_size": 128, "intermediate_size": hidden, "moe_intermediate_size": hidden}
        model = moe("cpu", family, torch.bfloat16, num_experts_per_tok=4, **sizes)
        model.save_pretrained(tmp_path / "wide")
        command = [bin_dir / "fp8ctl", "convert", "wide", "fp8", f"--scheme={scheme}"]
        subprocess.run([*command, "--device=cpu"], cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / "fp8"

    return make


def stored_values(tensors, name):
    [scale] = [value for key, value in tensors.items() if key.startswith(f"{name}.weight_scale")]
    return (tensors[f"{name}.weight"].float() * scale.float()).bfloat16()


@pytest.mark.parametrize("scheme", ["tensor", "block"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_checkpoint_loads_with_its_own_bytes(checkpoint, device, scheme, family, monkeypatch):
    folder = checkpoint(scheme, family=family)
    with monkeypatch.context() as patch:
        patch.delattr("fp8d.torch._frozen.weight.Stored.values")
        model = load_pretrained(folder, device=device)
        logits = model(tokens(device)).logits
    assert [(bool(row.recipe), row.frozen) for row in experts_rows(model)] == [(True, True)] * 2
    wide = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "wide").to(device)
    assert_near([logits], [wide(tokens(device)).logits], 14)
    ours, theirs = (list(each.model.layers[1].mlp.experts.parameters()) for each in (model, wide))
    assert_near([p.clone() for p in ours], theirs, 30)


def test_a_bias_that_chooses_experts_stays_in_fp32(bin_dir, tmp_path):
    model = moe("cpu", "deepseek_v3", torch.bfloat16, **DEEPSEEK)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias = 7 + torch.arange(4) / 1000
    model.save_pretrained(tmp_path / "wide")
    command = [bin_dir / "fp8ctl", "convert", "wide", "fp8", "--scheme=tensor", "--device=cpu"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_same(load_pretrained(tmp_path / "fp8").state_dict()[name], bias)


@pytest.mark.parametrize(("factor", "recipe"), [(1, "delayed"), (3, "blockwise")])
def test_gate_and_up_may_have_scales_of_their_own(checkpoint, device, factor, recipe):
    def change(tensors):
        for name in [name for name in tensors if "gate_proj.weight_scale" in name]:
            tensors[name.replace("gate_proj", "up_proj")] = tensors[name] * factor

    stored = edit_tensors(folder := checkpoint("tensor"), change)
    model = load_pretrained(folder, device=device)
    assert [row.recipe for row in experts_rows(model)] == [recipe] * 2
    expected = [stored_values(stored, f"{EXPERT}.{name}_proj") for name in ("gate", "up")]
    assert_same(
        model.model.layers[1].mlp.experts.gate_up_proj[2].clone().cpu(), torch.cat(expected)
    )


def test_experts_that_a_checkpoint_left_wide(checkpoint):
    def widen(tensors):
        for name in [n[:-7] for n in tensors if ".experts." in n and n.endswith(".weight")]:
            tensors[f"{name}.weight"] = stored_values(tensors, name)
            del tensors[next(key for key in tensors if key.startswith(f"{name}.weight_scale"))]

    stored = edit_tensors(folder := checkpoint("block"), widen)
    model = load_pretrained(folder)
    assert [row.recipe for row in experts_rows(model)] == [None] * 2
    assert_same(
        model.model.layers[1].mlp.experts.down_proj[2], stored[f"{EXPERT}.down_proj.weight"]
    )


UP = f"{EXPERT}.up_proj.weight"
FAULTS = {
    "lacks a weight of expert 2": lambda t: t.pop(UP),
    "no place for expert 7": lambda t: t.update({UP.replace(".2.", ".7."): t[UP].clone()}),
    "the model needs": lambda t: t.update({UP: t[UP][:64].clone()}),
    "all float8_e4m3fn": lambda t: t.update({UP: t[UP].bfloat16()}),
    "needs one of": lambda t: t.pop(f"{UP}_scale_inv"),
    "each channel": lambda t: t.update({f"{UP}_scale_inv": torch.ones(128, 1)}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_checkpoint_is_refused_by_name(checkpoint, fault):
    edit_tensors(folder := checkpoint("block"), FAULTS[fault])
    with pytest.raises(fp8d.InvalidArgumentError, match=fault):
        load_pretrained(folder)


def test_scales_that_would_share_a_block_are_refused(checkpoint):
    edit_tensors(
        folder := checkpoint("tensor", hidden=64),
        lambda t: t[next(k for k in t if k.startswith(f"{UP}_scale"))].mul_(3),
    )
    with pytest.raises(fp8d.InvalidArgumentError, match="multiple of 128"):
        load_pretrained(folder)
