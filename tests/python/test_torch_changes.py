"""Scripts that change a model on the server, or use it in ways that could be silently wrong."""

import copy
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fp8d
import fp8d.torch
from torch_testing import PATHS, needs_engine

convert = partial(fp8d.torch.convert, where="server")


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(8, 64, device=device)


@pytest.fixture
def layer(session, x):
    return convert(nn.Linear(64, 64, device=x.device), session, "tensorwise")


def on_server(session, x):
    return session.layer("linear").weights(like=x).weight


def test_master_weights_that_are_copied_in_go_up(session, layer, x):
    fp8d.torch.tie(session, optimizer := torch.optim.SGD([nn.Parameter(torch.zeros(1))]))
    layer(x).sum().backward()
    optimizer.step()
    layer.weight.data[1, 1] += 1
    layer(x)
    assert torch.equal(on_server(session, x), layer.weight)


def test_a_merge_between_evaluations_goes_up(session, layer, x):
    layer.eval()(x)
    layer.weight.data += 1
    layer(x)
    assert torch.equal(on_server(session, x), layer.weight)


def test_second_derivatives_are_refused(layer, x):
    with pytest.raises(fp8d.InvalidArgumentError, match=r'"linear".*create_graph'):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)


def test_an_evaluations_backward_refuses_changed_weights(layer, x):
    loss = layer.eval()(x).sum()
    layer.weight.detach().mul_(3)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_block_follows_a_replaced_child(session, x):
    block = convert(fp8d.torch.NormMLP(64, 32, device=x.device), session)
    assert block(x).any()
    block.down = nn.Linear(32, 64, False, x.device)
    nn.init.zeros_(block.down.weight)
    assert not block(x).any()
    assert not convert(block, session)(x).any()
    assert not session.layer("down").weights().weight.any()


def test_a_block_keeps_its_type_under_autocast(session, x):
    block = convert(fp8d.torch.NormMLP(64, 32, post_norm=True).to(x.device), session)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert block(x).dtype == torch.float32


def test_a_model_moves_to_another_session(client, session, layer, x):
    layer(x)
    with pytest.warns(UserWarning, match="no layer"):
        convert(layer, session)
    with client.session() as other:
        convert(layer, other, "rowwise")(x)
        assert other.layers()["linear"].recipe == "rowwise"


def test_a_copy_is_plain(session, x):
    model = nn.Sequential(nn.Linear(64, 64), fp8d.torch.NormMLP(64, 32)).to(x.device)
    expected = model(x)
    plain = copy.deepcopy(convert(model, session))
    assert type(plain[0]) is nn.Linear
    assert torch.equal(plain(x), expected)
    assert session.layers() == {}


def test_a_second_tie_replaces_the_first(session, layer):
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(2):
        fp8d.torch.tie(session, optimizer)
    optimizer.step()
    assert session.step_number == 1


def test_an_encoder_layer_evaluates_in_fp8(session, x):
    encoder = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True, device=x.device).eval()
    with torch.no_grad():
        convert(encoder, session)(x[None])
    assert list(session.layers()) == ["linear1", "linear2"]


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def two_sets_of_weights(model, x):
    y = 0
    for _ in range(2):
        weights = {name: p + torch.randn_like(p) / 8 for name, p in model.named_parameters()}
        y = y + torch.func.functional_call(model, weights, x)
    return y


def new_parameters_before_backward(model, x):
    y = model(x)
    model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True)
    with torch.no_grad():
        model(x)
    return y


def frozen_teacher_before_backward(model, x):
    y = model(x)
    torch.func.functional_call(model, {k: 2 * v for k, v in model.state_dict().items()}, x.detach())
    return y


@pytest.mark.parametrize("where", PATHS)
@pytest.mark.parametrize("kind", [nn.Linear, fp8d.torch.NormMLP])
@pytest.mark.parametrize(
    "script", [two_sets_of_weights, new_parameters_before_backward, frozen_teacher_before_backward]
)
def test_a_backward_pass_has_the_weights_of_its_forward_pass(session, x, script, kind, where):
    plain = kind(64, 64, device=x.device)
    gradients = []
    for model in plain, fp8d.torch.convert(copy.deepcopy(plain), session, where=where):
        torch.manual_seed(1)
        y = script(model, x.requires_grad_())
        gradients += torch.autograd.grad(y, x, torch.randn_like(y))
    assert error(gradients[1], gradients[0]) < 0.15


def test_weights_that_another_call_set_are_never_used(session, layer, x):
    expected = layer(x)
    session.layer("linear").set_weights(torch.zeros_like(layer.weight))
    with pytest.raises(fp8d.FailedPreconditionError, match=r'"linear".*another call has set'):
        layer(x)
    assert torch.equal(layer(x), expected)


def test_a_model_that_takes_a_lost_layers_name_is_noticed(replica, x):
    server = replica()
    with fp8d.connect(server.address) as client, client.session() as session:
        ours, theirs = (nn.Linear(64, 64, device=x.device) for _ in range(2))
        convert(ours, session)(x), convert(theirs, client.attach(session.id))
        server.crash_and_restart()
        theirs(x)
        with pytest.raises(fp8d.FailedPreconditionError, match="its own prefix"):
            ours(x)


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("where", PATHS)
def test_what_would_replace_or_record_the_product_is_refused(session, x, where, monkeypatch):
    layer = fp8d.torch.convert(nn.Linear(64, 64, device=x.device), session, where=where)
    with torch.device(x.device):
        layer(x)
    with pytest.raises(fp8d.InvalidArgumentError, match="make_fx"):
        make_fx(layer)(x)
    with pytest.raises(fp8d.InvalidArgumentError, match="Watching"), Watching():
        layer(x)
    layer.weight = Doubling(layer.weight.detach())
    with pytest.raises(fp8d.InvalidArgumentError, match="Doubling"):
        layer(x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    with pytest.raises(fp8d.InvalidArgumentError, match=r"patch of nn\.Linear"):
        layer(x)


@needs_engine
def test_a_block_runs_a_patched_norm(x, monkeypatch):
    plain = fp8d.torch.NormMLP(64, 64, device=x.device)
    block = fp8d.torch.convert(copy.deepcopy(plain))
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: 3 * x)
    assert error(block(x), plain(x)) < 0.15


@needs_engine
def test_a_loaded_scaling_state_is_not_taken_after_later_steps(x):
    def train(model, optimizer, steps):
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()

    first, second = (fp8d.torch.convert(nn.Linear(64, 64, device=x.device)) for _ in range(2))
    saving, loading = (torch.optim.SGD(model.parameters()) for model in (first, second))
    fp8d.torch.tie(first, saving), train(first, saving, 2)
    loading.load_state_dict(saving.state_dict())
    train(second, loading, 5)
    assert "fp8d_scaling" not in loading.state_dict()["param_groups"][0]
    assert json.loads(fp8d.torch.tie(second, loading).state_dict()["session"])["step"] == 5


def test_an_optimizer_saves_no_state_of_a_session_that_its_model_has_left(client, session):
    layer = convert(nn.Linear(64, 64), session)
    fp8d.torch.tie(session, optimizer := torch.optim.SGD(layer.parameters()))
    assert "fp8d_scaling" in optimizer.state_dict()["param_groups"][0]
    with client.session() as other:
        convert(layer, other)
        assert "fp8d_scaling" not in optimizer.state_dict()["param_groups"][0]
