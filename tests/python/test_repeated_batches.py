"""A batch that repeats is sent from a kept request, and its results' arrays are made when read."""

import copy
import dataclasses
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fp8d
import reference
from fp8d._transport import server_binding, shared_call
from reference import assert_identical, assert_matches, normal
from test_shared_memory import calls, path  # noqa: F401

torch = pytest.importorskip("torch")

SHAPES = {"a": (200, 200), "tiny": (3, 5), "b": (2, 100, 300), "c": (200, 200)}


@pytest.fixture
def shared(path):  # noqa: F811
    if path.place == "cuda" and path.session.transport("cuda").name != "cuda_ipc":
        pytest.skip("a CUDA tensor cannot lie in host memory")
    return path


@pytest.fixture
def on_torch(shared):
    if shared.place is None:
        pytest.skip("only PyTorch has this")
    return shared


@pytest.fixture
def written(monkeypatch):
    """Has an entry for each request that is written, and none for one that is sent again."""
    fill, entries = shared_call.SharedCall.fill, []
    monkeypatch.setattr(shared_call.SharedCall, "fill", lambda *a: entries.append(1) or fill(*a))
    return entries


def values(seed):
    return {name: normal(shape, seed=seed + i) for i, (name, shape) in enumerate(SHAPES.items())}


def resident(shared, seed=0):
    return {name: shared.resident(x) for name, x in values(seed).items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"delayed": True}, {"layout": "both", "granularity": "mx"}, {"layout": "transposed"}],
    ids=str,
)
def test_each_step_gets_results_of_its_own(session, shared, written, options):
    batch, steps = resident(shared), []
    for step in range(4):
        given = {name: x * (step + 1) for name, x in values(step).items()}
        for name, x in given.items():
            batch[name][...] = shared.tensor(x)
        steps.append(
            (shared.session.quantize(batch, **options), session.quantize(given, **options))
        )
        assert shared.session.open_amaxes == session.open_amaxes
        assert shared.session.compute_scales(batch) == session.compute_scales(given)
        assert shared.session.step() == session.step()
    assert len(written) == 2
    assert shared.session.slots() == session.slots()
    for actual, expected in steps:
        for name, wanted in expected.items():
            shared.assert_same(actual[name], wanted)
            assert (actual[name].clipped, actual[name].shape) == (wanted.clipped, wanted.shape)


def test_other_options_names_and_orders(session, shared):
    batch, given = resident(shared), values(0)
    for _ in range(2):
        for options in (
            {},
            {"format": "e5m2"},
            {"pow2": True},
            {"statistics": True},
            {"scale": 3.0},
            {"swiglu": {name: None if name == "tiny" else fp8d.SwiGLU() for name in SHAPES}},
            {"delayed": True, "record": False},
            {"delayed": ["w", None, "x", "y"]},
            {"delayed": ["x", None, "y", "z"]},
        ):
            for order in list(SHAPES), list(SHAPES)[::-1]:
                actual = shared.session.quantize({k: batch[k] for k in order}, **options)
                for name, wanted in session.quantize(
                    {k: given[k] for k in order}, **options
                ).items():
                    shared.assert_same(actual[name], wanted)
                    if wanted.statistics:  # A GPU adds up the noise in any order.
                        lost = pytest.approx(vars(wanted.statistics), rel=1e-12, abs=0)
                        assert vars(actual[name].statistics) == lost
                    else:
                        assert actual[name].statistics is None
                assert shared.session.open_amaxes == session.open_amaxes
        for options in {}, {"format": "e5m2"}, {"pow2": True}:
            expected = session.compute_scales(given, **options)
            assert shared.session.compute_scales(batch, **options) == expected


def test_views_at_one_address(client, shared):
    x = normal((256, 256), "fp16")
    kept = shared.resident(x)
    for _ in range(2):
        for view in (
            lambda x: x,
            lambda x: x.T,
            lambda x: x[:128],
            lambda x: x[:, :128],
            lambda x: x.reshape(512, 128)[:256],
            lambda x: x.reshape(128, 512)[:, :128],
            lambda x: x[:128, :128],
        ):
            shared.assert_same(shared.session.quantize(view(kept)), client.quantize(view(x)))


CHANGES = {
    "resized": lambda x, other: x.resize_(100, 200),
    "transposed": lambda x, other: x.t_(),
    "re-pointed": lambda x, other: x.set_(other),
    "moved out": lambda x, other: x.set_(other.clone()),
    "freed": lambda x, other: x.set_(),
    "retyped": lambda x, other: setattr(x, "data", x.view(torch.bfloat16).view(-1, 200)[:200]),
    "negated": lambda x, other: torch._C._set_neg(x, True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changes_in_place(client, on_torch, change):
    batch = resident(on_torch)
    on_torch.session.quantize(batch)
    CHANGES[change](batch["a"], batch["c"])
    for _ in range(2):
        expected = client.quantize(batch["a"].resolve_neg().float().cpu().numpy())
        on_torch.assert_same(on_torch.session.quantize(batch)["a"], expected)


def test_bad_arguments_are_still_refused(on_torch):
    x = on_torch.resident(normal((200, 200)))
    on_torch.session.quantize([x], delayed="x")
    for tensor, slot in (x.view(torch.int32), "x"), (x.to_sparse(), "x"), (x, [["x"]]):
        with pytest.raises(fp8d.InvalidArgumentError):
            on_torch.session.quantize([tensor], delayed=slot)


def test_a_kept_request_holds_no_memory(shared):
    for _ in range(2):
        batch = resident(shared)
        for _ in range(2):
            results = shared.session.quantize(batch)
        del batch
        gc.disable()
        try:
            # An unread result holds its own payload, and so one buffer.
            q = results["a"]
            del results
            shared.session._failover.binding._buffers.trim()
            assert shared.session.info().memory_bytes == 4 << 20
            assert_identical(shared.numpy(q.data), reference.quantize(values(0)["a"]).data)
            del q
            shared.session._failover.binding._buffers.trim()
            assert shared.session.info().memory_bytes == 0
        finally:
            gc.enable()


def test_a_kept_result_holds_no_others_memory(server, shared):
    x = normal((128, 256))
    batch = [shared.resident(x)] * 64
    buffers = calls(server, "CreateBuffer")
    kept = [shared.session.quantize(batch)[index] for index in range(40)]
    assert calls(server, "CreateBuffer") == buffers
    for q in kept:
        assert_identical(shared.numpy(q.data), reference.quantize(x).data)


def test_the_kept_requests_are_bounded(shared, written, monkeypatch):
    monkeypatch.setattr(server_binding, "_KEPT_ITEMS", 4)
    monkeypatch.setattr(shared_call, "_MAX_REPEATS", 2)
    batch = resident(shared)
    for _ in range(6):
        shared.session.quantize(batch)
    assert len(written) == 2
    for format in "e4m3", "e5m2", "e4m3":
        shared.session.quantize(batch, format=format)
    assert len(written) == 5


def test_a_batch_of_several_requests(start_server):
    with start_server(max_call_tensors=3).connect() as client:
        batch = {name: client.empty(shape) for name, shape in SHAPES.items()}
        for seed in range(2):
            for name, x in values(seed).items():
                batch[name][...] = x
            for name, q in client.quantize(batch).items():
                assert_matches(q, reference.quantize(batch[name]))


def test_a_quota_that_runs_out(start_server):
    with start_server(max_session_bytes="6MiB").connect() as client, client.session() as session:
        x = session.empty((512, 512))
        x[...] = normal((512, 512))
        with pytest.warns(fp8d.TransportWarning, match="max_session_bytes"):
            results = [session.quantize(x) for _ in range(30)]
    for q in results:
        assert_matches(q, reference.quantize(x))


def test_a_restart_and_a_lost_hidden_session(replica):
    server = replica()
    with fp8d.connect(server.unix_address) as client, client.session() as session:
        x, y = session.empty((512, 512)), client.empty((512, 512))
        for step in range(6):
            if step == 2:
                [hidden] = [each for each in client.sessions() if each.label == "transfer"]
                client.attach(hidden.id).delete()
            elif step == 4:
                server.crash_and_restart()
            x[...] = y[...] = normal((512, 512), seed=step)
            for q in session.quantize(x), client.quantize(y):
                assert_matches(q, reference.quantize(x))
            assert session.step() == step + 1


def test_threads_repeat_one_batch(client, shared):
    batch, expected = resident(shared), client.quantize(values(0))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: shared.session.quantize(batch)["a"], range(40)))
        barrier = threading.Barrier(4)
        for q in results:
            views = pool.map(lambda q: (barrier.wait(), q.data)[1], [q] * 4)
            assert {id(view) for view in list(views)} == {id(q.data)}
    for q in results:
        shared.assert_same(q, expected["a"])
        q.data[...] = q.data[0, 1]


@pytest.mark.parametrize(
    "remake",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda q: fp8d.Quantized(**dataclasses.asdict(q)),
    ],
)
def test_copies_of_an_unread_result(client, shared, remake):
    q = shared.session.quantize(resident(shared))["b"]
    other = remake(q)
    shared.assert_same(other, client.quantize(values(0)["b"]))
    assert (other.data is q.data) == (remake in (copy.copy, dataclasses.replace))
    assert list(vars(other)) == [field.name for field in dataclasses.fields(q)]


def test_an_unread_result_is_a_plain_value(server):
    with server.connect() as client:
        x = client.empty((200, 200))
        x[...] = normal((200, 200))
        first, second, third = client.quantize([x] * 3)
    assert_matches(pickle.loads(pickle.dumps(first)), reference.quantize(x))
    assert repr(second) == repr(server.client.quantize(x))
    with pytest.raises(dataclasses.FrozenInstanceError):
        third.data = None
    assert isinstance(third.scale, np.ndarray)
    assert third.scale is third.scale


def test_a_first_read_in_inference_mode_or_under_compile(on_torch):
    first, second = on_torch.session.quantize([on_torch.resident(normal((200, 200)))] * 2)
    with torch.inference_mode():
        assert not any(t.is_inference() for t in (first.data, first.scale_inv))
    widen = torch.compile(lambda q: q.data.float() * q.scale_inv, backend="eager", fullgraph=True)
    assert torch.equal(widen(second), first.dequantize())
    assert second.scale_inv.data_ptr() % 16 == 0


def _export(function, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    torch.export.export(Model(), (x,))


def _fake(function, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


MODES = {
    "export": _export,
    "fake": _fake,
    "grad": lambda function, x: torch.func.grad(function)(x),
    "trace": lambda function, x: torch.jit.trace(function, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", MODES)
def test_a_first_read_while_pytorch_traces_gives_a_real_tensor(on_torch, mode):
    x = on_torch.resident(normal((200, 200)))
    first, second = on_torch.session.quantize([x, x])
    MODES[mode](lambda a: (a * first.data.float() * first.scale_inv).sum(), x.clone())
    for tensor in (first.data, first.scale_inv):
        assert type(tensor) is torch.Tensor
        assert tensor.data_ptr() != 0
    assert torch.equal(first.dequantize(), second.dequantize())


@pytest.mark.parametrize("granularity", ["tensor", "mx"])
def test_pytorch_results_come_back_from_a_pickle(on_torch, granularity):
    x = on_torch.resident(normal((200, 192)))
    cast = on_torch.session.quantize(x, granularity=granularity, layout="both", format="e5m2")
    loaded = pickle.loads(pickle.dumps(cast))
    assert (loaded.data.dtype, loaded.transposed.dtype) == (torch.float8_e5m2,) * 2
    assert getattr(loaded.e8m0, "dtype", None) == getattr(cast.e8m0, "dtype", None)
    assert torch.equal(loaded.dequantize(), cast.dequantize())
