"""Which operands FP8 hurts: in the report, on the server, and what recipes would mend them."""

import copy
import io
import json
import subprocess

import grpc
import pytest
import torch
from torch import nn

import fp8d
from fp8d.torch import convert, report, suggest_recipes, tie
from fp8d.v1 import run_pb2, session_pb2
from test_torch_fusion import build, results, tokens
from torch_testing import RECIPES, assert_near, assert_same, needs_engine, random, small_model

pytestmark = needs_engine
HURT = "model.layers.1.mlp.down_proj"


def with_outliers(device):
    """One channel of one layer's input is huge, and its weights are as small."""
    model = build("llama", device, mlp_bias=False)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.bias = nn.Parameter(torch.zeros(256, device=device))
    with torch.no_grad():
        mlp.up_proj.bias[7], mlp.down_proj.weight[:, 7] = 1e6, 0
    return model


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    tie(model, optimizer)
    for _ in range(steps):
        results(model)
        optimizer.step()


@pytest.mark.parametrize("fuse", [True, False])
def test_the_report_names_the_hurt_layer_first(device, fuse):
    train(model := convert(with_outliers(device), fuse=fuse))
    found = report(model)
    assert (found[0].name, found[0].worst) == (HURT, "input") == found.operands[0][:2]
    assert found[0].flushed_share > 0.3 > 10 * found[1].flushed_share
    assert HURT in str(found).splitlines()[1]
    assert json.loads(json.dumps(found.records(), allow_nan=False))[0]["layer"] == HURT
    assert found.operands[0].amax > 1e5


def test_the_suggested_recipes_mend_it(device):
    plain = with_outliers(device)
    model = convert(copy.deepcopy(plain))
    train(model)
    x = tokens(model, 3, 19)
    gradients = [p.grad.clone() for p in model.parameters()]
    state = (scaling := tie(model, torch.optim.SGD(model.parameters()))).state_dict()
    recipes = suggest_recipes(model, lambda: model(x, labels=x).loss.backward())
    assert_same([p.grad for p in model.parameters()], gradients)
    assert scaling.state_dict() == state
    assert recipes == suggest_recipes(plain, lambda: plain(x, labels=x).loss.backward())
    assert len(recipes) == 14
    assert [name for name, recipe in recipes.items() if recipe != "delayed"] == [HURT]

    def error():
        return torch.dist(model(x).logits, plain(x).logits) / plain(x).logits.norm()

    before = error()
    convert(model, recipe=recipes)
    assert error() < 0.12 < before / 2
    assert {row.name: row.recipe for row in report(model) if row.recipe} == recipes
    assert max(each.flushed_share for each in report(model).operands) < 0.05


def test_a_row_of_outliers_needs_only_row_scales_and_a_high_bar_needs_bf16(device):
    layer, x = nn.Sequential(nn.Linear(128, 128, device=device)), random(64, 128, device=device)
    layer.requires_grad_(False)
    assert suggest_recipes(layer, lambda: layer(x), sqnr_db=40) == {"0": "bf16"}
    x[5] *= 1e6
    assert suggest_recipes(layer, lambda: layer(x)) == {"0": "rowwise"}
    with pytest.raises(fp8d.InvalidArgumentError, match="none of"):
        suggest_recipes(layer, lambda: None)
    with pytest.raises(fp8d.InvalidArgumentError, match='name "1"'):
        convert(layer, recipe={"1": "rowwise"})


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_sampling_changes_no_bit(device, family, recipe):
    plain = build(family, device, torch.bfloat16, attn_implementation="eager")
    models = [convert(copy.deepcopy(plain), recipe=recipe, sample_every=n) for n in (1, 0)]
    assert_same(*map(results, models))
    assert not report(models[1]).operands
    operands = report(models[0]).operands
    assert len(operands) == (0 if recipe == "bf16" else 24 if family == "gpt2" else 36)
    assert all(23 < each.sqnr_db < 36 for each in operands)


@pytest.mark.parametrize(
    ("recipe", "granularity"), [("tensorwise", "tensor"), ("blockwise", "1x128")]
)
def test_a_sample_agrees_with_the_whole_tensors_statistics(device, client, recipe, granularity):
    x = random(4096, 256, device=device)
    x[:, 3] *= 3e3
    layer = convert(nn.Linear(256, 256, device=device), recipe=recipe)
    layer(x)
    [found] = [each for each in report(layer).operands if each.operand == "input"]
    whole = client.quantize(x.cpu(), granularity=granularity, statistics=True).statistics
    assert found.sqnr_db == pytest.approx(whole.sqnr_db, abs=1)
    assert found.flushed_share == pytest.approx(whole.flushed_share, rel=0.1)
    assert recipe != "tensorwise" or found.amax == x.abs().max()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_latest_sample_counts(device, compiled):
    layer = convert(nn.Linear(64, 64, device=device), sample_every=3)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    scaling, amaxes = tie(layer, torch.optim.SGD(layer.parameters())), []
    for size in range(1, 6):
        run(torch.full((4, 64), size / 7, device=device)).sum().backward()
        scaling.step()
        amaxes += [7 * each.amax for each in report(layer).operands if each.operand == "input"]
    assert amaxes == pytest.approx([1, 1, 1, 4, 4])


def test_the_share_in_fp8_and_the_plot(device):
    model = convert(build("llama", device))
    with pytest.raises(fp8d.FailedPreconditionError, match="sampled"):
        report(model).plot()
    weights = sum(p.numel() for n, p in model.named_parameters() if n.endswith("proj.weight"))
    assert report(model).fp8_share == weights / sum(p.numel() for p in model.parameters())
    train(model)
    figure = report(model).plot()
    figure.savefig(io.BytesIO())
    assert [sum(len(line.get_xdata()) for line in axes.lines) for axes in figure.axes] == [36] * 3


def test_both_paths_find_the_same_health(device, client):
    found = []
    for where in ("local", "server"):
        with client.session() as session:
            model = convert(small_model(device), session, where=where)
            x = random(24, 80, device=device)
            x[3, 3] = torch.inf
            model(x).sum().backward()
            found.append(sorted(report(model).operands))
    assert [each[:4] for each in found[0]] == [each[:4] for each in found[1]]
    assert found[0][0].layer == "0"
    samples = [torch.tensor([each[4:7] for each in operands if each.amax]) for operands in found]
    assert_near(samples[:1], samples[1:], 100)


@pytest.mark.parametrize("where", ["local", "server"])
def test_the_server_shows_the_worst_operands(device, server, bin_dir, where):
    def fp8ctl(*arguments):
        command = [bin_dir / "fp8ctl", "sessions", f"--server={server.address}", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def series():
        return [each.labels for each in server.samples() if each.name.startswith("fp8d_worst")]

    slot = f"{HURT}/input"
    with server.connect() as client, client.session(label='a "run"') as session:
        train(model := convert(with_outliers(device), session, where=where))
        health = session.health()
        assert len(health) == (16 if where == "local" else 42)
        assert (health[0].slot, health[0].sqnr_db) == (slot, report(model)[0].sqnr_db)
        assert slot in next(line for line in fp8ctl().splitlines() if session.id in line)
        assert fp8ctl(session.id).partition("WORST OPERANDS")[2].splitlines()[1].startswith(slot)
        assert json.loads(fp8ctl(session.id, "--json"))["health"][0]["flushed_share"] > 0.3
        assert len(series()) == 4 * 16
        assert series().count({"operand": slot, "session": 'a "run"'}) == 4
    assert not series()


@pytest.mark.parametrize(
    ("worst", "message"),
    [
        ([{"slot": "a"}] * 17, "over the limit of 16"),
        ([{"slot": ""}], "worst"),
        ([{"slot": "a", "quality": {"flushed_share": 2}}], "from 0 to 1"),
        ([{"slot": "a", "quality": {"sqnr_db": float("nan")}}], "must be a number"),
    ],
)
def test_a_bad_report_is_refused(stub, session, worst, message):
    run = run_pb2.RunRequest(session_id=session.id)
    operands = [session_pb2.OperandHealth(**each) for each in worst]
    run.operations.add(report=run_pb2.ReportRequest(device="DEVICE_KIND_CPU", worst=operands))
    with pytest.raises(grpc.RpcError, match=message):
        stub.Run(run)
    assert not session.health()
