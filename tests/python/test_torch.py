"""Converted models under what training scripts do. On a GPU server, tensors are CUDA's."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8d
import fp8d.torch

RECIPES = ["delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16"]


@pytest.fixture
def session(server):
    with server.connect() as client, client.session() as session:
        yield session


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    block = fp8d.torch.NormMLP(96, 128, post_norm=True)
    return nn.Sequential(nn.Linear(80, 96), nn.GELU(), block, nn.Linear(96, 80, False)).to(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 24, 80, generator=torch.Generator().manual_seed(1)).to(device)


def results(model, x, forward=None):
    """The output, and the gradients of the input and of each parameter that takes one."""
    x = x.detach().requires_grad_()
    y = (forward or model)(x)
    inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    return [y, *torch.autograd.grad(y, inputs, dy)]


def assert_near(found, expected, decibels=17):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        noise = (ours.float() - theirs.float()).norm()
        assert noise <= theirs.float().norm() * 10 ** (-decibels / 20)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def versions(session):
    return {name: layer.weight_version for name, layer in session.layers().items()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_results_are_near_pytorchs(session, model, x, recipe):
    expected = results(model, x)
    fp8d.torch.convert(model, session, recipe)
    assert_near(results(model, x), expected, 40 if recipe == "bf16" else 17)
    assert {layer.recipe for layer in session.layers().values()} == {recipe}
    assert session.info().handle_count == 0


def test_parameters_ties_and_keys_stay(session):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 8, False))
    model[2].weight = model[0].weight
    parameters, keys = list(map(id, model.parameters())), list(model.state_dict())
    assert fp8d.torch.convert(model, session, filter=lambda _, name: name != "1") is model
    assert [type(layer) for layer in model[1:]] == [nn.Linear, fp8d.torch.Linear]
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (parameters, keys)
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast(session, model, x, dtype):
    def run():
        return results(model, x, torch.autocast(x.device.type, dtype)(model))

    expected = run()
    fp8d.torch.convert(model, session)
    assert_near(run(), expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x[:, :0],
        lambda x: x.transpose(0, 1),
        lambda x: x[::2, 1::3].unsqueeze(1),
        lambda x: x[0, :1].expand(5, 80),
        lambda x: x[0].t().contiguous().t(),
    ],
)
def test_any_rank_and_stride(session, model, x, view):
    fp8d.torch.convert(model, session, "tensorwise")
    found = results(model, view(x))
    assert found[0].shape == view(x).shape
    assert_same(found, results(model, view(x).contiguous()))


def test_micro_batches_in_flight_together_add_up(session, model, x):
    fp8d.torch.convert(model, session)
    model(x[:2]).sum().backward()
    model(x[2:]).sum().backward()
    apart = [p.grad for p in model.parameters()]
    model.zero_grad()
    (model(x[:2]).sum() + model(x[2:]).sum()).backward()
    assert_same([p.grad for p in model.parameters()], apart)
    assert set(versions(session).values()) == {1}


def test_a_layer_used_twice(session, x, device):
    layer = nn.Linear(80, 80, device=device)
    model = nn.Sequential(layer, nn.ReLU(inplace=True), nn.Identity(), layer)
    fp8d.torch.convert(model, session, "tensorwise")
    twin = nn.Sequential(nn.Linear(80, 80), nn.ReLU(), nn.Identity(), nn.Linear(80, 80)).to(device)
    twin.load_state_dict(model.state_dict())
    y, dx, w0, b0, w1, b1 = results(fp8d.torch.convert(twin, session, "tensorwise", prefix="t."), x)
    assert_same(results(model, x), [y, dx, w0 + w1, b0 + b1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_and_keeps_less(session, model, x, reentrant):
    _, _, *expected = results(fp8d.torch.convert(model, session, "tensorwise"), x)
    y = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
    # The last layer's pass waits for a call to take its drop along.
    assert session.info().handle_count <= 1
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y))
    assert_same([p.grad for p in model.parameters()], expected)
    assert session.info().handle_count == 0


def test_abandoned_passes_are_freed(session, model, x):
    fp8d.torch.convert(model, session)
    for _ in range(3):
        model(x)
    model(x).sum().backward()
    assert session.info().handle_count == 0


def test_frozen_layers_go_up_once(session, model, x):
    model[0].requires_grad_(False)
    model[2].gate_up.requires_grad_(False)
    expected = results(model, x)
    assert_near(results(fp8d.torch.convert(model, session), x), expected)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    fp8d.torch.tie(session, optimizer)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    assert versions(session) == {"0": 1, "2.gate_up": 1, "2.down": 3, "3": 3}
    assert len(session.slot("0/input").history) == session.step_number == 3


def test_evaluation_leaves_no_trace(session, model, x):
    expected = results(fp8d.torch.convert(model, session), x)
    before = session.state_dict()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_same(model(x), expected[0])
            model(1e4 * x)
    model.eval()(1e4 * x)
    assert session.state_dict() == before
    assert session.info().handle_count == 0
    assert_same(results(model, x), expected)


class ThroughData(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data[1, 1] += 1


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}, None])
def test_an_optimizers_update_goes_up(session, x, device, options, tied):
    layer = fp8d.torch.convert(nn.Linear(80, 80, device=device), session, "tensorwise")
    optimizer = (torch.optim.AdamW if options else ThroughData)(layer.parameters(), **options or {})
    if tied:
        fp8d.torch.tie(session, optimizer)
    layer(x).sum().backward()
    optimizer.step()
    layer(x), layer(x)
    assert versions(session) == {"linear": 2}
    assert_same(session.layer("linear").weights(like=x), (layer.weight, layer.bias))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.detach()[1, 1].zero_(),
        lambda layer: layer.bias.detach().zero_(),
        lambda layer: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()}),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
        lambda layer: setattr(layer.weight, "data", -layer.weight.data),
        lambda layer: layer.bfloat16(),
        lambda layer: (layer.weight.data.neg_(), layer.eval()),
        lambda layer: (layer.weight.data[1, 1].zero_(), fp8d.torch.mark_changed(layer)),
    ],
)
def test_weights_go_up_when_they_change_and_only_then(session, x, device, change):
    layer = fp8d.torch.convert(nn.Linear(80, 80, device=device), session, "tensorwise")
    layer(x), layer.eval()(x), session.step(), layer.train()(x)
    assert versions(session) == {"linear": 1}
    change(layer)
    layer(x), layer(x)
    assert versions(session) == {"linear": 2}
    assert_same(session.layer("linear").weights(like=x), (layer.weight, layer.bias))


def test_a_step_takes_two_calls_beside_its_passes(session, model, x, monkeypatch):
    optimizer = torch.optim.SGD(fp8d.torch.convert(model, session).parameters(), 1e-4)
    fp8d.torch.tie(session, optimizer)
    connection = session._home.transport.connection
    calls, call = [], connection.call
    monkeypatch.setattr(connection, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
    for _ in range(3):
        calls.clear()
        model(x).sum().backward()
        optimizer.step()
    assert len(calls) == 2 + 2 * 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_gives_the_same(session, model, x, backend):
    # Without the GELU, the compiler has no arithmetic of its own to round differently.
    model[1] = nn.Identity()
    model[2].down.requires_grad_(False)
    fp8d.torch.convert(model, session, "tensorwise")

    def twice(x):
        return torch.stack([model(x), checkpoint(model, x, use_reentrant=False), model(x)])

    forward = twice if backend == "aot_eager" else model
    torch.compiler.reset()
    compiled = torch.compile(forward, backend=backend, fullgraph=True)
    for _ in range(2):
        assert_near(results(model, x, compiled), results(model, x, forward), 120)
        with torch.no_grad():
            model[0].weight.neg_()
    assert session.info().handle_count == 0


def test_equal_layers_share_one_compilation(session, x, device):
    layers = nn.ModuleList(nn.Linear(80, 80, device=device) for _ in range(3))
    graphs = []
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in fp8d.torch.convert(layers, session):
        assert_same(torch.compile(layer, backend=backend)(x), layer(x))
    assert len(graphs) == 1


def test_casts_go_straight_into_scaled_mm(session, device):
    a, b = torch.randn(2, 64, 128, device=device)
    qa, qb = session.quantize(a, format="e5m2"), session.quantize(b)
    assert (qa.data.dtype, qb.data.dtype) == (torch.float8_e5m2, torch.float8_e4m3fn)
    y = torch._scaled_mm(qa.data, qb.data.t(), qa.scale_inv, qb.scale_inv, out_dtype=torch.float32)
    assert_near([y], [qa.dequantize() @ qb.dequantize().t()], 50)


def test_the_session_knows_its_open_amaxes(session, model, x):
    fp8d.torch.convert(model, session)(x).sum().backward()
    session.quantize(x, delayed="cast"), session.quantize(x, delayed="unseen", record=False)
    session.observe({"observed": 2.0, "cast": torch.inf})
    assert session.open_amaxes == {name: slot.open_amax for name, slot in session.slots().items()}
    session.step({"observed": 3.0})
    assert (session.open_amaxes, session.slot("observed").history) == ({}, [3])


def test_errors_name_the_layer(session, model, x):
    fp8d.torch.convert(model, session, prefix="net.")
    with pytest.raises(fp8d.InvalidArgumentError, match=r'"net\.0".* must be 80'):
        model(x[..., :5])
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(fp8d.NotFoundError, match=r'"net\.3".*retain_graph'):
        loss.backward()
    loss = model(x).sum()
    fp8d.torch.mark_changed(model)
    model(x)
    with pytest.raises(fp8d.StaleHandleError, match=r'"net\.3"'):
        loss.backward()
    with pytest.raises(fp8d.InvalidArgumentError, match=r'"net\.0".*state_dict'):
        pickle.dumps(model)
    with pytest.raises(fp8d.AlreadyExistsError, match=r'"net\.0".*prefix'):
        fp8d.torch.convert(nn.Sequential(nn.Linear(2, 2)), session, prefix="net.")
    session.delete()
    with pytest.raises(fp8d.NotFoundError, match=r'"net\.0"'):
        model(x)


@pytest.mark.parametrize(
    "options", [{"recipe": "fp4"}, {"recipe": "rowwise", "fp8_all_gather": True}]
)
def test_a_refused_conversion_changes_nothing(session, model, options):
    with pytest.raises(fp8d.InvalidArgumentError, match=options["recipe"]):
        fp8d.torch.convert(model, session, **options)
    assert type(model[0]) is nn.Linear
