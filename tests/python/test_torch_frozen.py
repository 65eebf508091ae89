"""Weights that are kept as FP8 alone, and checkpoints that load as such."""

import copy
import io
import json
import subprocess
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fp8d
from fp8d.torch import NormMLP, convert, disabled, load_pretrained, report, revert
from test_torch_fusion import build, settle, tokens
from test_torch_lora import adapted
from torch_testing import RECIPES, assert_near, assert_same, needs_engine, random

pytestmark = [needs_engine, pytest.mark.filterwarnings("ignore:a frozen FP8 weight")]


def base(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = nn.Linear(200, 264), NormMLP(264, 144), transformers.Conv1D(136, 264)
    return nn.Sequential(*layers).to(device, dtype).requires_grad_(False)


def frozen(device, **options):
    return convert(base(device), frozen="fp8", **options)


def passes(model, rows=40):
    weight = next(model.parameters())
    x = random(rows, 200, device=weight.device, dtype=weight.dtype).requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y, x, random(*y.shape, seed=1).to(y))]


def flags(model):
    return [row.frozen for row in sorted(report(model))]


VIEWS = {
    "transposed": lambda p: p.T,
    "rows": lambda p: p[64:],
    "repeated": lambda p: p[:1].expand(128, -1),
    "data": lambda p: p.data.T,
    "whole": lambda p: p.T.T,
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_frozen_weight_may_become_the_weight(device, view):
    layer = nn.Linear(128, 128, False, device).requires_grad_(False)
    convert(layer, frozen="fp8")
    x, values = random(40, 128, device=device), VIEWS[view](layer.weight.clone())
    layer(x)
    layer.weight = nn.Parameter(VIEWS[view](layer.weight), False)
    assert_near([layer(x), layer(x)], [x @ values.T] * 2, 24)
    assert_same(layer.double().state_dict()["weight"].clone().cpu(), values.double().cpu())
    assert report(layer)[0].frozen == (view == "whole")


def test_a_conv1d_may_be_given_a_linear_layers_frozen_weight(device):
    layers = nn.Sequential(nn.Linear(128, 128), transformers.Conv1D(128, 128))
    linear, conv = convert(layers.to(device).requires_grad_(False), frozen="fp8")
    conv.weight, x = linear.weight, random(40, 128, device=device)
    assert_near([conv(x)], [x @ linear.weight.clone()], 24)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_frozen_layer_computes_what_a_kept_one_does(device, recipe):
    model = frozen(device, recipe=recipe)
    assert flags(model) == [recipe != "bf16"] * 4
    assert_near(passes(model), passes(base(device)), 15)
    # Under row scales, backward casts the frozen values, and not the first ones, by columns.
    same = {"rowwise": 1, "rowwise_with_gw_hp": 1}.get(recipe, 2)
    kept = convert(base(device), recipe=recipe)
    assert_same(passes(model[::2])[:same], passes(kept[::2])[:same])
    assert passes(model, rows=0)[0].shape == (0, 136)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_frozen_weight_cannot_be_another_tensors_data(device, mode):
    weight, other = frozen(device)[0].weight, base(device)[0].weight
    before = other.clone()
    for source in (weight, weight.detach(), weight.t()):
        with mode(), pytest.raises(fp8d.InvalidArgumentError, match=r"assign its \.data"):
            other.data = source
    assert torch.equal(other, before)
    for source in (weight.data, weight.clone()):
        other.data = source
        assert torch.equal(other + 1, weight + 1)


def test_the_wide_copy_is_freed_though_an_optimizer_has_the_parameter(device):
    model = base(device)
    optimizer = torch.optim.SGD(model.parameters())
    weight, storage = model[0].weight, weakref.ref(model[0].weight.untyped_storage())
    convert(model, frozen="fp8")
    assert storage() is None
    assert optimizer.param_groups[0]["params"][0] is weight is model[0].weight
    assert (weight.dtype, weight.shape, weight.requires_grad) == (torch.bfloat16, (264, 200), False)
    assert isinstance(weight, nn.Parameter)
    payload = weakref.ref(weight.stored.payload)
    del model, optimizer, weight
    assert payload() is None


def test_only_an_own_weight_that_needs_no_gradient_is_frozen(device):
    model = nn.ModuleList(nn.Linear(32, 32, device=device) for _ in range(4)).requires_grad_(False)
    model[1].weight, _ = model[2].weight, model[3].requires_grad_()
    convert(model, frozen="fp8")
    assert flags(model) == [True, False, False, False]
    assert "tied" in report(model)[1].reason
    x, other = random(4, 32, device=device), nn.Parameter(random(32, 32, device=device), False)
    torch.func.functional_call(model[3], {"weight": other}, x)
    assert type(other) is nn.Parameter
    model[3].requires_grad_(False)(x)
    assert flags(model)[3]


WRITES = {
    "data": lambda w: w.data.mul_(1.01),
    "assign": lambda w: setattr(w, "data", w.data * 1.01),
    "twice": lambda w: (setattr(w, "data", w.data * 2), setattr(w, "data", w.data * 3)),
    "a view as data": lambda w: setattr(w, "data", w.data.as_strided(w.shape, (0, 1))),
    "through data's view": lambda w: w.data[2:].t()[0].data.fill_(1),
    "row": lambda w: w.__setitem__(3, 0),
    "view": lambda w: w.detach().view(-1)[::7].zero_(),
    "chunk": lambda w: w.t().chunk(2)[1].add_(1),
    "init": lambda w: nn.init.constant_(w, 0.01),
    "out": lambda w: torch.neg(w.clone(), out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("index", [0, 2])
def test_a_write_is_kept_exactly(device, write, index):
    layer = frozen(device)[index]
    plain, x = copy.deepcopy(layer), random(4, (200, 0, 264)[index], device=device).bfloat16()
    for each in (layer, plain):
        WRITES[write](each.weight)
    assert_same([layer.weight, layer(x)], [plain.weight, plain(x)])
    assert "written" in report(layer)[0].reason


def test_a_handle_on_a_weight_stays_the_layers(device):
    model = frozen(device)
    first, last = model[0].weight, model[2].weight
    first.mul_(2)
    first.requires_grad_()
    model.load_state_dict({"2.weight": last.flip(0)}, strict=False)
    assert (model[0].weight is first, model[2].weight is last) == (True, True)
    last.zero_()
    assert_same(passes(model)[0][0], model[2].bias)


def test_data_is_a_real_tensor(device):
    model = frozen(device)
    weight, other = model[0].weight, nn.Parameter(torch.empty(0, device=device), False)
    expected = weight.clone()
    other.data = old = weight.data
    assert flags(model) == [True] * 4
    with pytest.warns(RuntimeWarning, match="full precision"):
        weight.data = torch.zeros_like(weight)
    passes(model)
    weight.data = old
    assert_same([other, model[0].weight, copy.deepcopy(old)], [expected] * 3)
    convert(model, frozen="fp8")
    assert flags(model) == [True] * 4
    assert_near(passes(model), passes(frozen(device)), 20)


def test_a_wider_type_or_the_first_values_leave_it_frozen(device):
    model = frozen(device)
    expected = passes(model)
    model.load_state_dict(base(device).state_dict())
    assert_same(passes(model), expected)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    assert flags(model) == [True] * 4
    assert_near(passes(model), passes(base(device).float()), 15)


def test_outliers_adapters_and_weights_that_train_stay_wide(device):
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("a", "b", "modules_to_save")})
    model.to(device).requires_grad_(False).b.requires_grad_()
    model.a.weight[0, 0] = 1e5
    before = copy.deepcopy(convert(model, frozen="fp8")).state_dict()
    torch.optim.SGD(model.parameters()).step()
    for layer in model.requires_grad_(False).values():
        layer(random(4, 64, device=device))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(flags(model))
    assert report(model).operands[0][:2] == ("a", "weight")


def test_a_write_reaches_a_layer_that_replays(device):
    model = convert(adapted(build("llama", device)), frozen="fp8")
    settle(model)
    model.get_submodule("model.model.layers.0.mlp.down_proj.base_layer").weight.mul_(-3)
    x = tokens(model, 3, 19)
    assert_near([model(x).logits], [copy.deepcopy(model)(x).logits], 14)


def test_unfreezing_trains_the_same_parameter(device):
    model = frozen(device)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), model[0].weight.clone()
    model[0].weight.requires_grad = True
    model(random(8, 200, device=device).bfloat16()).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)
    passes(model.requires_grad_(False))
    assert flags(model) == [False, True, True, True]


def test_a_state_dict_is_wide_and_loads_anywhere(device, tmp_path):
    model = frozen(device)
    expected, wide = passes(model), copy.deepcopy(model).cpu().state_dict()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "a")
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    assigned = base("meta")
    assigned.load_state_dict(model.state_dict(), assign=True)
    for state in (safetensors.torch.load_file(tmp_path / "a"), saved, assigned.cpu().state_dict()):
        torch.testing.assert_close(dict(state), dict(wide), rtol=0, atol=0)
    for state in (saved, model.state_dict()):
        model.load_state_dict(state)
        assert flags(model) == [True] * 4
        assert_same(passes(model), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_frozen_unless_that_erases_their_change(device, assign):
    model = frozen(device)
    state = copy.deepcopy(model).state_dict()
    state["0.weight"] = state["0.weight"].flip(0)
    state["2.weight"] = state["2.weight"] + 1e-4 * random(264, 136, device=device).bfloat16()
    model.load_state_dict(state, assign=assign)
    assert flags(model) == [True, True, True, False]
    assert_near([model[0].weight], [state["0.weight"]], 30)
    assert_same(model[2].weight, state["2.weight"])
    assert "written" in report(model[2])[0].reason


def test_moving_keeps_the_bytes(device):
    model = frozen("cpu")
    payload = model[0].weight.stored.payload
    model.to(device, torch.float32)
    assert flags(model) == [True] * 4
    assert_same(model[0].weight.stored.payload.cpu(), payload)
    assert_near(passes(model), passes(base(device, torch.float32)), 15)
    model[0].weight.zero_()
    assert "written" in report(model[0])[0].reason


def test_disabled_and_revert_use_the_frozen_values(device):
    model = frozen(device)
    expected = passes(copy.deepcopy(model))
    with disabled(model):
        assert_same(passes(model), expected)
    assert flags(model) == [True] * 4
    assert_same(passes(revert(model)), expected)
    assert {(type(p), p.requires_grad) for p in model.parameters()} == {(nn.Parameter, False)}


def test_it_compiles(device):
    model = frozen(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(passes(compiled), passes(model))
    with disabled(model):
        assert_near(passes(compiled), passes(model), 35)
    model[0].weight.mul_(2)
    assert_same(passes(compiled), passes(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frozen": "int4"}, "must be"), ({"frozen": "fp8", "fp8_all_gather": True}, "neither")],
)
def test_bad_options(options, message):
    with pytest.raises(fp8d.InvalidArgumentError, match=message):
        convert(base("cpu"), **options)


@pytest.fixture
def checkpoint(bin_dir, tmp_path):
    def make(scheme, **options):
        build("qwen3", "cpu", torch.bfloat16, **options).save_pretrained(tmp_path / "wide")
        command = [bin_dir / "fp8ctl", "convert", "wide", "fp8", f"--scheme={scheme}"]
        subprocess.run([*command, "--device=cpu"], cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / "fp8"

    return make


def edit_tensors(folder, change):
    [path] = folder.glob("*.safetensors")
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, path.name)})
    )
    return tensors


@pytest.mark.parametrize(
    ("scheme", "recipe"), [("tensor", "delayed"), ("channel", "rowwise"), ("block", "blockwise")]
)
@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_loads_with_its_own_bytes(
    checkpoint, device, scheme, recipe, tied, monkeypatch
):
    folder = checkpoint(scheme, tie_word_embeddings=tied, head_dim=64)
    stored = edit_tensors(folder, lambda _: None)
    with monkeypatch.context() as patch:
        patch.delattr("fp8d.torch._frozen.weight.Stored.values")
        model = load_pretrained(folder, device=device)
        logits = model(x := tokens(model, 2, 9)).logits
    rows = [row for row in report(model) if row.recipe]
    assert {(row.recipe, row.frozen, row.fused) for row in rows} == {(recipe, True, True)}
    assert len(rows) == 14
    for row in rows:
        payload = model.get_submodule(row.name).weight.stored.payload
        assert_same(payload.cpu(), stored[f"{row.name}.weight"].view(torch.uint8))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert not any(p.requires_grad for p in model.parameters())
    wide = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "wide").to(device)
    assert_near([logits], [wide(x).logits], 14)
    model.save_pretrained(folder.parent / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "saved").to(device)
    assert_same(saved(x).logits, copy.deepcopy(model)(x).logits)


def test_other_tools_names_for_scales(checkpoint):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name).flatten()
            tensors[name.replace("weight_scale", "input_scale")] = torch.ones(())

    folder = checkpoint("channel")
    model = load_pretrained(folder)
    edit_tensors(folder, rename)
    assert_same(load_pretrained(folder)(x := tokens(model, 2, 9)).logits, model(x).logits)


UP = "model.layers.1.mlp.up_proj"
FAULTS = {
    "lacks": lambda tensors: tensors.pop("model.norm.weight"),
    "no place": lambda tensors: tensors.update({f"{UP}.weight_zero_point": torch.ones(1)}),
    "needs one of": lambda tensors: tensors.pop(f"{UP}.weight_scale"),
    "only scales by": lambda tensors: tensors.update({f"{UP}.weight_scale": torch.ones(256, 4)}),
    "NaN": lambda tensors: tensors[f"{UP}.weight_scale"][:1].fill_(torch.nan),
    "the model needs": lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
    "e5m2": lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].view(torch.float8_e5m2)}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_checkpoint_is_refused_by_name(checkpoint, fault):
    edit_tensors(folder := checkpoint("channel"), FAULTS[fault])
    with pytest.raises(fp8d.InvalidArgumentError, match=fault):
        load_pretrained(folder)


def test_a_wide_checkpoint_and_mxfp8_are_refused(checkpoint):
    folder = checkpoint("mxfp8")
    for path, message in ((folder, "fp8ctl convert"), (folder.parent / "wide", "no FP8 weight")):
        with pytest.raises(fp8d.InvalidArgumentError, match=message):
            load_pretrained(path)
