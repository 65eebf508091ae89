"""The choice between the two paths, and that they give the same bits."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import fp8d
import fp8d.torch
from torch_testing import RECIPES, assert_same, needs_engine, needs_gpu, random, results

pytestmark = needs_engine


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client


def mixed_model(width, hidden, device, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(width, width),
        fp8d.torch.NormMLP(width, hidden, post_norm=True),
        transformers.pytorch_utils.Conv1D(width, width),
        fp8d.torch.NormMLP(width, hidden),
        nn.Linear(width, width, False),
    )
    model[3].gate_up.requires_grad_(False)
    return model.to(device, dtype)


@pytest.mark.parametrize("where", ["local", "server"])
def test_a_lazily_negated_tensor_keeps_its_sign(client, device, where):
    def passes(model, view):
        model[0].weight = nn.Parameter(view(model[0].weight.detach()))
        x, dy = (view(random(48, 64, seed=seed, device=device)) for seed in range(2))
        y = model(x.requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]

    with client.session() as session:
        model = mixed_model(64, 48, device, torch.float32)[:2]
        fp8d.torch.convert(model, session, "tensorwise", where=where)
        expected = passes(model, lambda tensor: tensor)
        assert_same(passes(model, lambda tensor: torch._neg_view(-tensor)), expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("rows", "width", "hidden", "dtype"),
    [
        (256, 128, 256, torch.bfloat16),
        (37, 50, 27, torch.float32),
        (48, 64, 48, torch.float16),
        (2304, 1024, 2048, torch.bfloat16),
    ],
)
def test_the_same_bits(client, device, recipe, rows, width, hidden, dtype):
    if rows > 1000 and device == "cpu":
        pytest.skip("this size is for the GPU's dense kernels")

    def train(session, where):
        model = mixed_model(width, hidden, device, dtype)
        fp8d.torch.convert(model, session, recipe, where=where)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        fp8d.torch.tie(session, optimizer)
        found = []
        # A scale fits, then clips, then is too small.
        for step, size in enumerate([1, 0.9, 4, 0.01]):
            x = size * random(rows, width, seed=step, device=device, dtype=dtype)
            found += results(model, x)
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                found.append(model(x))
        return found, session.slots()

    with client.session(margin=1) as first, client.session(margin=1) as second:
        (ours, our_slots), (theirs, their_slots) = train(first, "local"), train(second, "server")
        assert_same(ours, theirs)
        assert our_slots == their_slots
        assert first.layers() == {}


def test_auto_goes_by_the_device(session, device):
    model = fp8d.torch.convert(nn.Linear(16, 16), session)
    assert [row.where for row in fp8d.torch.report(model)] == ["server"]
    model.to(device)(torch.ones(16, device=device))
    on_cpu = device == "cpu"
    assert [row.where for row in fp8d.torch.report(model)] == ["server" if on_cpu else "local"]
    assert list(session.layers()) == (["linear"] if on_cpu else [])


def test_both_paths_in_one_session(session, device):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    fp8d.torch.convert(model, session, where="server", filter=lambda _, name: name == "0")
    fp8d.torch.convert(model, session, where="local")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    fp8d.torch.tie(session, optimizer)
    for _ in range(3):
        model(torch.ones(4, 16, device=device)).sum().backward()
        optimizer.step()
    assert [row.where for row in fp8d.torch.report(model)] == ["server", "local"]
    assert [len(slot.history) for slot in session.slots().values()] == [3] * 6


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {"where": "server"}, "needs a session"),
        ((), {"where": "gpu"}, "where is 'gpu'"),
        (("rowwise",), {}, "recipe="),
        ((), {"recipe": "rowwise", "input_scaling": "delayed"}, "delayed scaling needs"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, message):
    layer = nn.Linear(4, 4)
    with pytest.raises(fp8d.InvalidArgumentError, match=message):
        fp8d.torch.convert(layer, *arguments, **options)
    assert type(layer) is nn.Linear


def without_engine(program, *arguments):
    prologue = "import sys; sys.modules['fp8d_engine'] = None; import torch, fp8d.torch\n"
    command = [sys.executable, "-W", "always", "-c", prologue + program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)


def test_without_the_engine_local_raises_and_the_server_serves(shared_server):
    program = """
session = fp8d.connect(sys.argv[1]).session()
for arguments, where in (((), "auto"), ((session,), "local")):
    try:
        fp8d.torch.convert(torch.nn.Linear(4, 4), *arguments, where=where)
    except fp8d.FailedPreconditionError as error:
        print("not installed" in str(error) and "pip install" in str(error))
fp8d.torch.convert(torch.nn.Linear(4, 4), session)(torch.ones(4))
print(*session.layers())
"""
    run = without_engine(program, shared_server("cpu").address)
    assert run.stdout.split() == ["True", "True", "linear"]
    assert "slow path" not in run.stderr


def test_without_the_engine_a_session_closes_whatever_became_of_its_model(start_server):
    program = """
import gc
client = fp8d.connect(sys.argv[1])
for fate in "kept", "dropped", "on meta":
    with client.session() as session:
        model = fp8d.torch.convert(torch.nn.Linear(4, 4), session)
        model(torch.ones(4))
        if fate == "dropped":
            del model
            gc.collect()
        elif fate == "on meta":
            model.to("meta")
    print(len(client.sessions()))
"""
    assert without_engine(program, start_server().address).stdout.split() == ["0"] * 3


@needs_gpu
def test_without_the_engine_auto_says_once_that_a_gpu_model_is_slow(shared_server):
    program = """
session = fp8d.connect(sys.argv[1]).session()
for prefix in "ab":
    layer = fp8d.torch.convert(torch.nn.Linear(4, 4).cuda(), session, prefix=prefix)
    layer(torch.ones(4).cuda())
print(*session.layers())
"""
    run = without_engine(program, shared_server("cuda:0").unix_address)
    assert run.stdout.split() == ["a", "b"]
    assert run.stderr.count("SlowPathWarning: ") == 1
    assert "not installed" in run.stderr
