"""A small message limit changes how tensors travel, and nothing else."""

import numpy as np
import pytest

import fp8d
import layer_reference as layers
import raw
import reference
from reference import GROUPS, assert_identical, assert_matches, normal

LIMIT = 32 << 10


@pytest.fixture
def small(shared_server, device):
    server = shared_server(device, max_message_bytes=LIMIT, max_call_tensors=8)
    yield server
    assert server.client.sessions() == []


@pytest.fixture
def small_session(small):
    with small.client.session() as session:
        yield session


def test_a_large_batch_takes_several_calls_and_no_buffers(small, small_session):
    batch = {f"t{i}": normal((i + 1, 100), seed=i) for i in range(40)}
    buffers = small.metric("fp8d_calls_total", method="CreateBuffer")
    results = small_session.quantize(batch, delayed=True)
    scales = small_session.compute_scales(batch)
    widened = small_session.dequantize(results)
    assert small.metric("fp8d_calls_total", method="CreateBuffer") == buffers
    assert list(results) == list(batch)
    for name, x in batch.items():
        expected = reference.quantize(x)
        assert_matches(results[name], expected)
        assert_identical(widened[name], expected.values)
        assert scales[name].amax == small_session.slot(name).open_amax == expected.amax


def test_many_observations(small_session):
    amaxes = {f"s{i}": np.nan if i % 10 == 0 else i for i in range(100)}
    assert small_session.observe(amaxes) == 10
    assert small_session.slot("s99").open_amax == 99


@pytest.mark.parametrize("granularity", GROUPS)
def test_large_tensors_among_small_ones(small, granularity):
    batch = [normal(7), normal((301, 517), "bf16"), normal((0, 3)), normal((300, 200)).T]
    results = small.client.quantize(batch, granularity=granularity, layout="both")
    widened = small.client.dequantize(results)
    for i in (0, 1, 3):
        expected = reference.quantize(batch[i], granularity=granularity)
        assert_matches(results[i], expected)
        assert_identical(widened[i], expected.values)
    assert widened[2].shape == (0, 3)


def test_every_size_around_the_limit(small):
    x = normal(LIMIT // 2 + 100, "fp16")
    for size in range(LIMIT // 2 - 900, x.size, 25):
        q = small.client.quantize({"n" * 200: x[:size]}, layout="both")["n" * 200]
        assert_matches(q, reference.quantize(x[:size]))
        q = small.client.quantize(x[: size // 2])
        assert_identical(small.client.dequantize(q), q.dequantize())


@pytest.mark.parametrize(
    ("granularity", "shape", "given"),
    [
        ("row", (3, 2001, 5), False),
        ("row", (6000, 5), True),
        ("column", (3, 7001), True),
        ("1x128", (1501, 300), False),
        ("128x1", (300, 1501), False),
        ("mx", (700, 333), False),
        ("mx", (300001,), False),
    ],
)
def test_scales_that_outgrow_a_message(client, small, granularity, shape, given):
    x = normal(shape)
    x.flat[::1001], x.flat[1::7] = np.nan, 1e-9
    scale = reference.quantize(x, granularity=granularity).scale * 2 if given else None
    options = {"granularity": granularity, "scale": scale, "layout": "both", "statistics": True}
    whole, chunked = client.quantize(x, **options), small.client.quantize(x, **options)
    assert_matches(chunked, whole)
    assert_identical(chunked.e8m0, whole.e8m0)
    assert vars(chunked.statistics) == pytest.approx(vars(whole.statistics), rel=1e-5)


def test_a_given_scale_must_fit_in_a_message(small):
    with pytest.raises(fp8d.ResourceExhaustedError, match=str(LIMIT)):
        small.client.quantize(normal((LIMIT, 2)), granularity="row", scale=np.ones(LIMIT, "f"))


@pytest.mark.parametrize("shape", [(40, 500), (2, 3000, 16)], ids=["few scales", "many scales"])
def test_producers(client, small, shape):
    x, other = normal(shape, "bf16"), normal(shape, "bf16", seed=1)
    for option in (
        {"norm": fp8d.RMSNorm(normal(shape[-1]), residual=other)},
        {"swiglu": fp8d.SwiGLU(other)},
        {"swiglu": fp8d.SwiGLU()},
    ):
        whole, parts = (c.quantize(x, granularity="row", **option) for c in (client, small.client))
        assert_matches(parts, whole)
        assert_identical(parts.residual_sum, whole.residual_sum)


def test_a_large_layer(session, small_session):
    x, weight, bias, dy = layers.operands(150, 200, 300, "fp32")

    def train(session):
        fc = session.linear("fc", weight, bias)
        yield from layers.run(fc, x, dy)
        fc.set_weights(layers.bf16(2 * weight))
        yield fc.forward(x)
        yield from (*fc.backward(dy, accumulate=True), *fc.fetch_gradients(), *fc.weights())

    layers.assert_all_identical(train(small_session), train(session))
    assert small_session.info().memory_bytes == session.info().memory_bytes


def test_a_large_block_uploads_its_input_once(small, session, small_session):
    h = normal((300, 64))

    def make(session):
        w13, w2 = session.linear("w13", normal((192, 64))), session.linear("w2", normal((64, 96)))
        last = fp8d.LayerNorm(normal(64), normal(64), residual=fp8d.BLOCK_INPUT)
        return session.block(fp8d.RMSNorm(normal(64)), w13, fp8d.SwiGLU(), w2, last)

    def backward(block):
        gradients = block.backward(h)
        return gradients.input, *(t for pair in gradients.parts.values() for t in pair)

    whole, chunked = make(session), make(small_session)
    before = small.metric("fp8d_transferred_bytes_total", direction="in")
    assert_identical(chunked.forward(h), whole.forward(h))
    assert small.metric("fp8d_transferred_bytes_total", direction="in") - before < 1.1 * h.nbytes
    layers.assert_all_identical(backward(chunked), backward(whole))


def test_a_refused_large_pass_frees_its_buffers(small_session):
    x, weight, _, dy = layers.operands(150, 200, 300, "fp32")
    fc = small_session.linear("fc", weight)
    fc.forward(x)
    fc.set_weights(weight)
    before = raw.snapshot(small_session)
    with pytest.raises(fp8d.StaleHandleError):
        fc.backward(dy)
    assert raw.snapshot(small_session) == before


def test_every_layer_size_around_the_limit(small_session):
    x, weight, bias, dy = layers.operands(LIMIT // 16, 4, 4, "fp32")
    fc = small_session.linear("n" * 200, weight, bias)
    for chain in (fc, small_session.block(fp8d.LayerNorm(bias, bias), fc, fp8d.LayerNorm(bias))):
        for rows in range(len(x) - 160, len(x), 5):
            chain.forward(x[:rows], handle="h" * 200)
            assert chain.backward(dy[:rows], handle="h" * 200).input.shape == (rows, 4)


@pytest.mark.parametrize(
    ("last", "options"),
    [
        ({"z": np.zeros(3)}, {}),
        ({"z": normal((1,) * 17)}, {}),
        ({"": normal(4)}, {}),
        ({"z" * 513: normal(4)}, {}),
        ({"z": normal(3)}, {"swiglu": fp8d.SwiGLU()}),
        ({"z": normal(3)}, {"norm": fp8d.RMSNorm(normal(4))}),
    ],
    ids=["type", "rank", "empty name", "long name", "odd width", "norm weight"],
)
def test_a_split_batch_is_checked_before_its_first_call(small_session, last, options):
    batch = {f"t{i}": normal(4) for i in range(20)} | last
    with pytest.raises((fp8d.InvalidArgumentError, fp8d.ResourceExhaustedError)):
        small_session.quantize(batch, delayed=True, **options)
    assert small_session.slots() == {}


def test_32_mib_inline_and_in_chunks(client, shared_server, device):
    x = normal((4096, 4096), "bf16")
    expected = reference.quantize(x)
    assert_matches(client.quantize(x), expected)
    assert_matches(shared_server(device, max_message_bytes="4MiB").client.quantize(x), expected)
