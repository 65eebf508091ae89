"""The arenas behind shared_memory and cuda_ipc: the same bytes, and results that stay valid."""

import gc
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fp8d
import reference
from reference import GROUPS, assert_identical, assert_matches, normal

torch = pytest.importorskip("torch")

FIELDS = ("data", "transposed", "scale", "scale_inv", "amax", "e8m0", "residual_sum")


class Path:
    """A session that insists on a transport, and the kind of tensor that it is given."""

    def __init__(self, client, session, place):
        self.client, self.session, self.place = client, session, place

    def tensor(self, array):
        return array if self.place is None else torch.from_numpy(array).to(self.place)

    def resident(self, array):
        tensor = self.session.empty(array.shape, array.dtype, device=self.place)
        tensor[...] = self.tensor(array)
        return tensor

    def numpy(self, tensor):
        """A result, as a call with NumPy inputs would have returned it."""
        if tensor is None or self.place is None:
            return tensor
        assert tensor.device.type == self.place
        return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).cpu().numpy()

    def assert_same(self, actual, expected):
        for field in FIELDS:
            assert_identical(self.numpy(getattr(actual, field)), getattr(expected, field), field)


@pytest.fixture(
    params=[
        ("shared_memory", None),
        ("shared_memory", "cpu"),
        ("shared_memory", "cuda"),
        ("cuda_ipc", "cuda"),
    ],
    ids=["numpy", "torch", "cuda through the host", "cuda_ipc"],
)
def path(request, server, device):
    transport, place = request.param
    if place == "cuda" and (device == "cpu" or not torch.cuda.is_available()):
        pytest.skip("needs a GPU on both sides")
    with server.connect(transport=transport) as client, client.session() as session:
        yield Path(client, session, place)


def calls(server, method):
    return server.metric("fp8d_calls_total", method=method)


@pytest.mark.parametrize("granularity", GROUPS)
def test_casts_give_the_networks_bytes(client, path, granularity):
    batch = [normal((1301, 517), "fp16"), normal(7), normal((0, 3)), normal((3, 100, 200))]
    options = {"granularity": granularity, "layout": "both"}
    expected = client.quantize(batch, **options)
    for caller in (path.session, path.client):
        results = caller.quantize([path.tensor(x) for x in batch], **options)
        for q, values, wanted in zip(results, caller.dequantize(results), expected, strict=True):
            path.assert_same(q, wanted)
            assert_identical(path.numpy(values), wanted.dequantize())


def test_producers_and_given_scales(client, path):
    x, other, weight = normal((90, 500)), normal((90, 500), seed=1), normal(500)
    for option in (
        lambda t: {"norm": fp8d.RMSNorm(t(weight), residual=t(other))},
        lambda t: {"swiglu": fp8d.SwiGLU(t(other))},
        lambda t: {"scale": t(np.full(90, 3, np.float32))},
    ):
        q = path.session.quantize(path.tensor(x), granularity="row", **option(path.tensor))
        path.assert_same(q, client.quantize(x, granularity="row", **option(np.asarray)))


def test_layers_and_blocks_give_the_networks_bytes(session, path):
    def train(session, t):
        w13 = session.linear("w13", t(normal((192, 64), "fp16", 0.1)))
        w2 = session.linear("w2", t(normal((64, 96), std=0.1)), t(normal(64)))
        last = fp8d.LayerNorm(t(normal(64)), t(normal(64)), residual=fp8d.BLOCK_INPUT)
        block = session.block(fp8d.RMSNorm(t(normal(64))), w13, fp8d.SwiGLU(), w2, last)
        h = t(normal((300, 64)))
        y = block.forward(h)
        gradients = block.backward(y)
        yield from (y, gradients.input, gradients[w13].weight, gradients[w2].weight)
        session.step()
        w13.set_weights(gradients[w13].weight / 64)
        yield w13.backward(w13.forward(h), accumulate=True).input
        yield from (w13.fetch_gradients().weight, w13.weights().weight, *w2.weights())

    pairs = zip(train(path.session, path.tensor), train(session, np.asarray), strict=True)
    for index, (actual, expected) in enumerate(pairs):
        assert_identical(path.numpy(actual), expected, f"result {index}")


VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[1:],
    "columns": lambda x: x[..., 3:-4],
    "transposed": lambda x: x[2, 5:, 1:].T,
    "uneven": lambda x: x[:, 1:],
    "every other": lambda x: x[..., ::2],
    "column": lambda x: x[0, :, 7],
    "element": lambda x: x[1, 2, 3, ...],
}


def test_views_of_shared_tensors(client, path):
    x = normal((3, 200, 301), "fp16")
    resident = path.resident(x)
    results = path.session.quantize({k: view(resident) for k, view in VIEWS.items()})
    for name, view in VIEWS.items():
        path.assert_same(results[name], client.quantize(view(x)))


@pytest.mark.parametrize("shape", [(2051, 2053), (1, 3, 1 << 21)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_array_is_copied_in_whole(server, client, shape, order):
    x = np.asarray(normal(shape), order=order)
    with server.connect(transport="shared_memory") as shared:
        assert_identical(shared.quantize(x).data, client.quantize(x).data, "data")


def test_a_large_array_is_copied_in_after_the_main_thread_has_ended(server):
    script = f"""
import threading, numpy, fp8d
def work():
    threading.main_thread().join()
    print(session.quantize(x).amax)
session, x = fp8d.connect({server.unix_address!r}).session(), numpy.ones((2048, 2048), "f")
session.quantize(x)
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "1.0\n"


def test_what_lies_in_the_arena_is_not_copied(path):
    """A copy would need another buffer."""
    if path.place == "cuda" and path.session.transport("cuda").name != "cuda_ipc":
        pytest.skip("a CUDA tensor cannot lie in host memory")
    x = path.resident(normal((3, 1024, 1024)))
    memory = path.session.info().memory_bytes
    views = [VIEWS[name](x) for name in ("whole", "rows", "columns", "transposed")]
    amaxes = [scale.amax for scale in path.session.compute_scales(views)]
    assert amaxes == [abs(view).max() for view in views]
    assert path.session.info().memory_bytes == memory


def test_memory_is_used_again_but_never_under_a_live_view(server, path):
    x = normal((512, 512))
    expected = reference.quantize(x).data
    data = path.session.quantize(path.tensor(x)).data
    aliases = [data[100:], data.T[::2].T]
    if path.place:
        aliases = [torch.from_dlpack(aliases[0].view(torch.uint8)), aliases[1].detach()]
    del data
    buffers = calls(server, "CreateBuffer")
    for alias, wanted in zip(aliases.copy(), (expected[100:], expected[:, ::2]), strict=True):
        gc.collect()
        for _ in range(20):
            path.session.quantize(path.tensor(-x))
        assert_identical(path.numpy(alias), wanted)
        aliases.pop(0)
    assert calls(server, "CreateBuffer") == buffers


def test_a_result_that_only_autograd_holds(path):
    if path.place is None:
        pytest.skip("NumPy has no autograd")
    q = path.session.quantize(path.tensor(normal((200, 200))))
    factor = torch.ones(200, 200, device=path.place, requires_grad=True)
    product = factor * path.session.dequantize(q)
    gc.collect()
    path.session.dequantize(path.session.quantize(path.tensor(normal((200, 200), seed=1))))
    product.sum().backward()
    assert torch.equal(factor.grad, q.dequantize())


def test_results_outlive_their_session_and_client(path):
    x = normal((512, 512))
    results = [caller.quantize(path.tensor(x)) for caller in (path.session, path.client)]
    path.session.close()
    path.client.close()
    gc.collect()
    for q in results:
        assert_identical(path.numpy(q.data), reference.quantize(x).data)


def test_results_outlive_the_server(start_server):
    server, x = start_server(), normal((512, 512))
    with server.connect(transport="shared_memory") as client:
        q = client.quantize(x)
        server.stop()
    assert_matches(q, reference.quantize(x))
    q.data[:] = 1
    assert q.data.all()


def test_a_saved_result_holds_only_its_own_bytes(path):
    data = path.session.quantize(path.tensor(normal((512, 512)))).data
    torch.save(data, saved := io.BytesIO())
    assert saved.tell() < 2 * data.nbytes


def test_threads_share_an_arena(path):
    def cast(seed):
        x = normal((100 + 37 * seed, 256), seed=seed)
        return x, path.session.quantize(path.tensor(x))

    with ThreadPoolExecutor(4) as pool:
        for x, q in list(pool.map(cast, range(40))):
            assert_identical(path.numpy(q.data), reference.quantize(x).data)


@pytest.mark.parametrize("background", [False, True])
def test_a_call_waits_for_the_cuda_stream(path, background):
    if path.place != "cuda":
        pytest.skip("the host has no streams")
    session = path.session
    x = path.resident(np.zeros((1024, 1024), np.float32))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (3, 5):
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            q = session.submit(session.quantize, x).result() if background else session.quantize(x)
            assert q.amax.item() == value


def test_detaching_frees_the_arena(server, path):
    with server.connect() as client, client.attach(path.session.id) as other:
        q = other.quantize(x := normal((512, 512)))
        assert other.info().memory_bytes > 0
    assert path.session.info().memory_bytes == 0
    assert_matches(q, reference.quantize(x))
