"""How layers that run on the server use it. On a GPU server, tensors are CUDA's."""

from functools import partial

import pytest
import torch
from torch import nn

import fp8d
import fp8d.torch
from torch_testing import assert_near, assert_same, random, results, small_model

convert = partial(fp8d.torch.convert, where="server")


@pytest.fixture
def session(server):
    with server.connect() as client, client.session() as session:
        yield session


@pytest.fixture
def model(device):
    return small_model(device)


@pytest.fixture
def x(device):
    return random(4, 24, 80, device=device)


def versions(session):
    return {name: layer.weight_version for name, layer in session.layers().items()}


def test_abandoned_passes_are_freed(session, model, x):
    convert(model, session)
    for _ in range(3):
        model(x)
    model(x).sum().backward()
    assert session.info().handle_count == 0


def test_frozen_layers_go_up_once(session, model, x):
    model[0].requires_grad_(False)
    model[2].gate_up.requires_grad_(False)
    expected = results(model, x)
    assert_near(results(convert(model, session), x), expected)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    fp8d.torch.tie(session, optimizer)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    assert versions(session) == {"0": 1, "2.gate_up": 1, "2.down": 3, "3": 3}
    assert len(session.slot("0/input").history) == session.step_number == 3


class ThroughData(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data[1, 1] += 1


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}, None])
def test_an_optimizers_update_goes_up(session, x, device, options, tied):
    layer = convert(nn.Linear(80, 80, device=device), session, "tensorwise")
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
        lambda layer: layer.weight.data[1, 1].zero_(),
    ],
)
def test_weights_go_up_when_they_change_and_only_then(session, x, device, change):
    layer = convert(nn.Linear(80, 80, device=device), session, "tensorwise")
    layer(x), layer.eval()(x), session.step(), layer.train()(x)
    assert versions(session) == {"linear": 1}
    change(layer)
    layer(x), layer(x)
    assert versions(session) == {"linear": 2}
    assert_same(session.layer("linear").weights(like=x), (layer.weight, layer.bias))


@pytest.mark.parametrize("stored", [True, False])
def test_a_step_takes_two_calls_beside_its_passes(replica, stored, model, x, monkeypatch):
    session = replica(stored=stored).server.client.session()
    optimizer = torch.optim.SGD(convert(model, session).parameters(), 1e-4)
    fp8d.torch.tie(session, optimizer)
    connection = session._failover.binding.connection
    calls, call = [], connection.call
    monkeypatch.setattr(connection, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
    for _ in range(3):
        calls.clear()
        model(x).sum().backward()
        optimizer.step()
    exports = [request for request, *_ in calls if "ExportSession" in type(request).__name__]
    assert (len(calls) - len(exports), len(exports)) == (2 + 2 * 3, 0 if stored else 1)


def test_casts_go_straight_into_scaled_mm(session, device):
    a, b = torch.randn(2, 64, 128, device=device)
    qa, qb = session.quantize(a, format="e5m2"), session.quantize(b)
    assert (qa.data.dtype, qb.data.dtype) == (torch.float8_e5m2, torch.float8_e4m3fn)
    y = torch._scaled_mm(qa.data, qb.data.t(), qa.scale_inv, qb.scale_inv, out_dtype=torch.float32)
    assert_near([y], [qa.dequantize() @ qb.dequantize().t()], 50)


def test_layers_are_made_with_their_recipe_and_go_up_once_a_step(session, model, x):
    convert(model, session, "rowwise")
    model(x[:2]).sum().backward()
    (model(x[:2]).sum() + model(x[2:]).sum()).backward()
    assert {layer.recipe for layer in session.layers().values()} == {"rowwise"}
    assert set(versions(session).values()) == {1}


def test_errors_name_the_layer(session, model, x):
    convert(model, session, prefix="net.", replay=False)
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(fp8d.NotFoundError, match=r'"net\.3".*retain_graph'):
        loss.backward()
    loss = model(x).sum()
    fp8d.torch.mark_changed(model)
    model(x)
    with pytest.raises(fp8d.StaleHandleError, match=r'"net\.3"'):
        loss.backward()
    session.delete()
    with pytest.raises(fp8d.NotFoundError, match=r'"net\.0"'):
        model(x)
