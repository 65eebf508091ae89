"""Fused norms and SwiGLU against FP64."""

import numpy as np
import pytest

import fp8d
import reference
from reference import DTYPES, assert_identical, normal

NORMS = [fp8d.LayerNorm, fp8d.RMSNorm]
norms = pytest.mark.parametrize("kind", NORMS)
scalings = pytest.mark.parametrize("granularity", ["tensor", "row"])


def exact_norm(x, norm):
    def wide(operand, absent):
        return absent if operand is None else operand.astype(np.float64)

    x = x.astype(np.float64) + wide(norm.residual, 0)
    if isinstance(norm, fp8d.LayerNorm):
        x -= x.mean(-1, keepdims=True)
    x /= np.sqrt(np.mean(x * x, -1, keepdims=True) + norm.eps)
    return x * wide(norm.weight, 1) + wide(norm.bias, 0)


def exact_swiglu(gate, up):
    gate = gate.astype(np.float64)
    return gate * np.exp(-np.logaddexp(0, -gate)) * up.astype(np.float64)


def ordinals(codes):
    """Neighbouring FP8 values get neighbouring numbers."""
    magnitude = (codes & 0x7F).astype(np.int16)
    return np.where(codes & 0x80, -magnitude, magnitude)


def count_ties(exact, q, expected, differs, scale):
    """The differing bytes that are both right, as the exact value lies midway between them.

    A bare RMSNorm under a row scale is x * 448 / amax, which for 16-bit inputs is often a tie.
    """
    if scale is None:
        axis = -1 if q.granularity == "row" else None
        scale = reference.LARGEST[q.format] / np.abs(exact).max(axis, keepdims=True)
    scaled = exact[differs] * np.broadcast_to(scale, exact.shape)[differs]
    fp8 = reference.FP8[q.format]
    ours, theirs = (result.data[differs].view(fp8).astype(np.float64) for result in (q, expected))
    return np.isclose(scaled, (ours + theirs) / 2, rtol=1e-14, atol=0).sum()


def assert_close(q, exact, scale=None):
    """A byte may be one code off, in at most 0.1% of the elements."""
    expected = reference.quantize(exact, q.format, q.granularity, scale=scale)
    np.testing.assert_allclose(q.amax, expected.amax, rtol=1e-5)
    np.testing.assert_allclose(q.scale, expected.scale, rtol=1e-5)
    assert q.data.shape == exact.shape
    distance = np.abs(ordinals(q.data) - ordinals(expected.data))
    assert distance.max() <= 1
    assert distance.sum() - count_ties(exact, q, expected, distance > 0, scale) <= exact.size / 1000
    if q.transposed is not None:
        assert_identical(q.transposed, reference.matrix(q.data).T)


@norms
@scalings
@pytest.mark.parametrize(
    "shape", [(1, 1, 15), (1, 10, 15), (1, 10, 512), (1, 10, 4096), (3, 14336), (2, 65536)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm(client, kind, granularity, shape, dtype):
    x, norm = normal(shape, dtype, std=2), kind()
    assert_close(client.quantize(x, norm=norm, granularity=granularity), exact_norm(x, norm))


@pytest.mark.parametrize(("kind", "granularity"), [(NORMS[0], "tensor"), (NORMS[1], "row")])
def test_norm_of_a_training_batch(client, kind, granularity):
    x, norm = normal((4, 2048, 4096), "bf16"), kind(normal(4096, "bf16", seed=1))
    assert_close(client.quantize(x, norm=norm, granularity=granularity), exact_norm(x, norm))


@norms
@scalings
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_with_every_operand(client, kind, granularity, dtype):
    x, residual = normal((5, 20, 333), dtype), normal((5, 20, 333), dtype, seed=1)
    weight, bias = normal(333, dtype, seed=2), normal(333, "fp32", 0.1, seed=3)
    norm = kind(weight=weight, bias=bias, eps=0.01, residual=residual)
    q = client.quantize(x, norm=norm, granularity=granularity, layout="both")
    assert_close(q, exact_norm(x, norm))
    expected_sum = (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)
    assert_identical(q.residual_sum, expected_sum)


def test_layer_norm_of_rows_far_from_zero(client):
    x, norm = normal((64, 1024)) + np.float32(30), fp8d.LayerNorm()
    assert_close(client.quantize(x, norm=norm, granularity="row"), exact_norm(x, norm))


@norms
def test_a_nonfinite_input_spreads_within_its_row(client, kind):
    x = normal((3, 256))
    x[0, 5], x[1, 7] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        exact = exact_norm(x, kind())
    q = client.quantize(x, norm=kind())
    assert q.nonfinite == np.isnan(exact).sum() == 256 + (1 if kind is fp8d.RMSNorm else 256)
    assert_close(q, exact)


@norms
def test_norm_of_a_transposed_input(client, kind):
    x = normal((200, 70)).T
    assert_close(client.quantize(x, norm=kind(), format="e5m2"), exact_norm(x, kind()))


@scalings
@pytest.mark.parametrize("shape", [(1, 10, 15), (37, 4096), (3, 14336)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_apart_and_packed(client, granularity, shape, dtype):
    gate, up = normal(shape, dtype, std=3), normal(shape, dtype, seed=1)
    gate.flat[:2] = -200, 20
    batch, swiglu = [gate, np.concatenate([gate, up], axis=-1)], [fp8d.SwiGLU(up), fp8d.SwiGLU()]
    for q in client.quantize(batch, swiglu=swiglu, granularity=granularity, layout="both"):
        assert_close(q, exact_swiglu(gate, up))


@pytest.mark.parametrize("kind", [*NORMS, fp8d.SwiGLU])
def test_delayed_scaling_records_the_produced_amax(session, kind):
    x = normal((40, 512), "bf16", std=5)
    if kind is fp8d.SwiGLU:
        option, exact = {"swiglu": kind()}, exact_swiglu(x[:, :256], x[:, 256:])
    else:
        option, exact = {"norm": kind()}, exact_norm(x, kind())
    session.observe({"h": 2.0})
    session.step()
    q = session.quantize(x, delayed="h", **option)
    assert_close(q, exact, scale=224)
    assert q.clipped > 0
    assert session.slot("h").open_amax == q.amax
