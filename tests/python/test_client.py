"""The client's own behaviour: containers, array kinds, arguments and connections."""

import socket

import numpy as np
import pytest

import fp8d
import reference
from reference import DTYPES, assert_identical, assert_matches, normal

X = normal((6, 40))


@pytest.fixture
def server(shared_server):
    return shared_server("cpu")


def test_results_take_the_form_of_the_argument(client):
    assert isinstance(client.quantize(X), fp8d.Quantized)
    assert client.quantize([]) == []
    assert client.quantize({}) == {}
    pair = client.quantize((X, 2 * X))
    assert isinstance(pair, tuple)
    assert pair[1].amax == 2 * pair[0].amax
    assert list(client.quantize({("layer", 1): X, 0: X})) == [("layer", 1), 0]


def test_options_for_each_tensor(session):
    results = session.quantize(
        {"a": X, "b": X, "c": X},
        scale={"c": None, "b": 2, "a": None},
        delayed=["slot", None, None],
        norm={"a": None, "b": None, "c": fp8d.RMSNorm(np.full(40, 100, np.float32))},
    )
    assert results["b"].scale == 2
    assert results["c"].amax > 100
    assert {name: s.open_amax for name, s in session.slots().items()} == {"slot": np.abs(X).max()}


@pytest.mark.parametrize("granularity", ["tensor", "row", "mx"])
def test_numpy_results_own_their_memory(client, granularity):
    q = client.quantize(X, granularity=granularity, layout="both")
    assert q.data.dtype == q.transposed.dtype == np.uint8
    assert q.scale.shape == {"tensor": (), "row": (6, 1), "mx": (6, 2)}[granularity]
    assert (q.e8m0 is not None) == (granularity == "mx")
    for array in (q.data, q.transposed, q.scale, q.scale_inv, q.amax):
        assert isinstance(array, np.ndarray)
        assert array.flags.writeable
        assert array.flags.owndata
        assert array.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_big_endian_arrays(client, dtype):
    x = normal((6, 40), dtype)
    swapped = x.astype(x.dtype.newbyteorder(">"))
    assert_matches(client.quantize(swapped), reference.quantize(x))
    assert_matches(client.quantize(swapped.T), reference.quantize(x.T))


@pytest.mark.parametrize("format", reference.FP8)
def test_local_dequantization_of_every_byte(format):
    codes, half = np.arange(256, dtype=np.uint8), np.float32(0.5)
    q = fp8d.Quantized(
        format=format,
        granularity="tensor",
        shape=(256,),
        data=codes,
        scale=2,
        scale_inv=half,
        amax=0,
    )
    expected = codes.view(reference.FP8[format]).astype(np.float32) * half
    assert_identical(q.dequantize(), expected)
    assert np.signbit(q.dequantize()[0x80])


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_in_gives_pytorch_out(client, dtype, place):
    from torchao_reference import randn, torch

    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    x = torch.nn.Parameter(randn(70, 40, dtype=dtype).to(place))
    for view in (x, x.T, x[1::2, 3:], x[0, 0], x[:1].expand(5, 40)):
        q = client.quantize(view, format="e5m2", granularity="mx")
        expected = reference.quantize(view.detach().float().cpu().numpy(), "e5m2", "mx")
        assert (q.data.dtype, q.e8m0.dtype) == (torch.float8_e5m2, torch.float8_e8m0fnu)
        assert_identical(q.data.view(torch.uint8).cpu().numpy(), expected.data)
        local, remote = q.dequantize(x.dtype), client.dequantize(q, x.dtype)
        assert torch.equal(local, remote)
        assert torch.equal(local.cpu(), torch.from_numpy(expected.values).to(x.dtype))
        assert {t.device for t in (q.data, q.scale, q.amax, local, remote)} == {x.device}


def test_a_batch_may_mix_kinds(client):
    torch = pytest.importorskip("torch")
    ours, theirs = client.quantize([X, torch.from_numpy(X)])
    assert (theirs.data.dtype, theirs.scale.shape) == (torch.float8_e4m3fn, ())
    assert_identical(theirs.dequantize().numpy(), ours.dequantize())
    assert client.quantize(torch.empty(0, 4)).dequantize().shape == (0, 4)
    for unsupported in (torch.ones(2).double(), torch.ones(2).to_sparse()):
        with pytest.raises(fp8d.InvalidArgumentError, match="not supported"):
            client.quantize(unsupported)


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ({"w": X.astype(np.float64)}, {}, 'tensor "w": float64 is not supported; convert it to'),
        ([X, X.astype(np.int32)], {}, 'tensor "1": int32'),
        (X.astype(np.uint8), {}, "uint8"),
        ([1.0, 2.0], {}, "expected a NumPy array or a PyTorch tensor, got float"),
        (X, {"format": "e3m4"}, "unknown format 'e3m4'; use one of 'e4m3', 'e5m2'"),
        (X, {"granularity": "block"}, "granularity 'block'.*'128x128'"),
        (X, {"layout": "T"}, "layout"),
        (X, {"delayed": True}, "needs a dict"),
        (X, {"delayed": "x", "granularity": "row"}, "needs granularity tensor"),
        (X, {"delayed": "x", "scale": 1}, "cannot be combined"),
        ([X, X], {"delayed": ["x"]}, "1 entries for 2 tensors"),
        ({"a": X}, {"scale": {"b": 1}}, "keys"),
        (X, {"scale": 0.0}, "between"),
        (X, {"scale": np.nan}, "between"),
        (X, {"scale": 1, "granularity": "mx"}, "mx"),
        (X, {"scale": np.ones((1, 6), np.float32), "granularity": "row"}, r"needs \[6, 1\]"),
        (X, {"norm": fp8d.RMSNorm(), "swiglu": fp8d.SwiGLU()}, "cannot be combined"),
        (X, {"norm": "rms"}, "fp8d.RMSNorm"),
        (X, {"norm": fp8d.LayerNorm(eps=-1)}, "eps"),
        (X, {"norm": fp8d.LayerNorm(residual=X.astype(np.float16))}, "residual is fp16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(session, tensors, options, cause):
    with pytest.raises(fp8d.InvalidArgumentError, match=cause):
        session.quantize(tensors, **options)


def test_delayed_scaling_needs_a_session(client):
    with pytest.raises(fp8d.InvalidArgumentError, match="needs a session"):
        client.quantize(X, delayed="x")


def test_results_outlive_the_client(server):
    with fp8d.connect(server.address) as client:
        q = client.quantize(X)
    assert_identical(q.dequantize(), reference.quantize(X).values)
    with pytest.raises(fp8d.ClosedError):
        client.quantize(X)


@pytest.mark.parametrize("wait", [0, 0.3])
def test_an_address_where_nothing_listens(wait):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(fp8d.UnavailableError, match=address):
            fp8d.connect(address, wait=wait)


def test_a_unix_socket_and_a_server_that_goes_away(start_server, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s') / 'fp8d.sock'}"
    server = start_server(listen=f"127.0.0.1:0,{address}")
    with fp8d.connect(address, reconnect=0.2) as client, client.session() as session:
        assert_matches(session.quantize(X), reference.quantize(X))
        server.stop()
        assert server.process.returncode == 0
        with pytest.raises(fp8d.UnavailableError, match=r"fp8d\.sock"):
            session.step()
