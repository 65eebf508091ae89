"""Every granularity, layout and option against the NumPy reference."""

import numpy as np
import pytest

import reference
from reference import DTYPES, FP8, GROUPS, assert_identical, assert_matches, normal

SHAPES = [(), (1,), (19,), (1, 1), (111, 15), (128, 256), (129, 257), (3, 50, 989), (1000, 3)]
granularities = pytest.mark.parametrize("granularity", GROUPS)
formats = pytest.mark.parametrize("format", FP8)
dtypes = pytest.mark.parametrize("dtype", DTYPES)


@formats
@dtypes
@granularities
def test_ragged_shapes_in_both_layouts(client, granularity, dtype, format):
    batch = [normal(shape, dtype, 3.0, seed) for seed, shape in enumerate(SHAPES)]
    options = {"format": format, "granularity": granularity}
    for x, q in zip(batch, client.quantize(batch, layout="both", **options), strict=True):
        assert_matches(q, reference.quantize(x, **options))


@pytest.mark.parametrize("seed", range(40))
def test_random_combinations(client, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 400, 2)
    x = normal((rows, columns), rng.choice(list(DTYPES)), 10.0 ** rng.integers(-6, 4), seed)
    x.flat[rng.integers(0, x.size, 3)] = rng.choice([np.nan, np.inf, -np.inf, -0.0], 3)
    x = x.T if rng.random() < 0.5 else x
    layout = rng.choice(["row_major", "transposed", "both"])
    options = {
        "format": rng.choice(list(FP8)),
        "granularity": rng.choice(list(GROUPS)),
        "pow2": rng.random() < 0.5,
    }
    q = client.quantize(x, layout=layout, **options)
    assert (q.data is None, q.transposed is None) == (layout == "transposed", layout == "row_major")
    expected = reference.quantize(x, **options)
    assert_matches(q, expected)
    assert_identical(q.dequantize(), expected.values)
    assert_identical(client.dequantize(q), expected.values)


@granularities
def test_views_give_the_bytes_of_a_contiguous_copy(client, granularity):
    x = normal((140, 270), "bf16")
    misaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    views = {
        "transposed": x.T,
        "sliced": x[3:137, 5:266],
        "stepped": x[::2, ::3],
        "reversed": x[::-1, ::-1],
        "broadcast": np.broadcast_to(x[0], x.shape),
        "permuted": x.reshape(10, 14, 270).transpose(2, 0, 1),
        "misaligned": misaligned,
    }
    for name, q in client.quantize(views, granularity=granularity, layout="both").items():
        assert_matches(q, reference.quantize(views[name].copy(), granularity=granularity))


@formats
@granularities
def test_extreme_magnitudes_get_finite_scales(client, granularity, format):
    lone = np.zeros((256, 256), np.float32)
    lone[200, 3] = 5
    batch = [lone, *(np.full((130, 130), v, np.float32) for v in (0, 1e-45, 1e-37, 3e38))]
    options = {"format": format, "granularity": granularity}
    for x, q in zip(batch, client.quantize(batch, **options), strict=True):
        for table in (q.scale, q.scale_inv):
            assert np.all(np.isfinite(table) & (table > 0))
        assert not np.isnan(q.dequantize()).any()
        assert_matches(q, reference.quantize(x, **options))


@formats
@granularities
def test_nonfinite_elements_are_counted_and_reach_no_scale(client, granularity, format):
    x = np.array([[1, np.nan, -2], [np.inf, -np.inf, np.nan]], np.float32)
    q = client.quantize(x, format=format, granularity=granularity)
    assert q.nonfinite == 4
    assert q.amax.max() == 2
    assert np.all(q.data[~np.isfinite(x)] == 0x7F)
    assert_matches(q, reference.quantize(x, format, granularity))


@granularities
@pytest.mark.parametrize("shape", [(0,), (0, 4096), (5, 0), (2, 0, 3)])
def test_empty_tensors(client, granularity, shape):
    q = client.quantize(np.zeros(shape, np.float32), granularity=granularity, layout="both")
    assert q.data.shape == q.dequantize().shape == client.dequantize(q).shape == shape
    assert q.transposed.size == 0
    assert np.all(q.amax == 0)
    assert np.all(np.isfinite(q.scale))


@pytest.mark.parametrize(
    ("format", "kept", "clipped"), [("e4m3", 464, 464.00003), ("e5m2", 61439.996, 61440)]
)
def test_clipping_starts_where_rounding_would_overflow(client, format, kept, clipped):
    x = np.array([kept, -kept, clipped, -clipped, 3e38], np.float32)
    q = client.quantize(x, format=format, scale=1.0)
    assert q.clipped == 3
    assert np.all(np.abs(q.dequantize()) == reference.LARGEST[format])


@pytest.mark.parametrize("granularity", [name for name in GROUPS if name != "mx"])
def test_given_scales(client, granularity):
    x = normal((150, 300), "bf16")
    dynamic = reference.quantize(x, granularity=granularity).scale
    factors = np.random.default_rng(1).uniform(1.2, 3, dynamic.shape)
    scale = np.asarray(dynamic * factors, np.float32)
    q = client.quantize(x, granularity=granularity, scale=scale, layout="both")
    assert q.clipped > 0
    assert_matches(q, reference.quantize(x, granularity=granularity, scale=scale))


@dtypes
@granularities
def test_local_and_remote_dequantization_agree(client, granularity, dtype):
    x = normal((2, 70, 259), std=20)
    options = [{"format": "e4m3"}, {"format": "e5m2", "layout": "transposed"}]
    batch = [client.quantize(x, granularity=granularity, **each) for each in options]
    for q, remote in zip(batch, client.dequantize(batch, dtype), strict=True):
        expected = reference.quantize(x, q.format, granularity).values.astype(DTYPES[dtype])
        assert remote.dtype == q.dequantize(dtype).dtype == expected.dtype
        assert remote.tobytes() == q.dequantize(dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "options", [{"scale": 300.0}, *({"granularity": name} for name in GROUPS)], ids=str
)
def test_statistics(client, options):
    x = normal((200, 300))
    x[::3, ::5] *= 1e-8
    x[0, :50] = 0
    expected = reference.quantize(x, **options)
    statistics = client.quantize(x, statistics=True, **options).statistics
    assert statistics.flushed_share == pytest.approx(np.mean((x != 0) & (expected.values == 0)))
    assert statistics.flushed_share > 0.05
    assert statistics.clipped_share == pytest.approx(expected.clipped / x.size)
    assert statistics.sqnr_db == pytest.approx(reference.sqnr_db(x, expected.values), abs=0.01)


def test_an_exact_cast_has_infinite_sqnr(client):
    x = np.array([448, -1, 0.5], np.float32)
    assert client.quantize(x, statistics=True).statistics.sqnr_db == np.inf
    assert client.quantize(x).statistics is None


@formats
@pytest.mark.parametrize("pow2", [False, True])
def test_compute_scales_takes_one_call_for_a_whole_model(server, format, pow2):
    dtypes = list(DTYPES)
    weights = {f"w{i}": normal((i % 7 + 1, 3 * i + 1), dtypes[i % 3], seed=i) for i in range(224)}
    weights["w5"][0, 0] = np.inf
    weights["w6"] = weights["w6"].T
    calls = server.metric("fp8d_calls_total", method="ComputeScales")
    scales = server.client.compute_scales(weights, format=format, pow2=pow2)
    assert server.metric("fp8d_calls_total", method="ComputeScales") == calls + 1
    for name, x in weights.items():
        q = reference.quantize(x, format, pow2=pow2)
        assert scales[name] == (q.amax, q.scale, q.scale_inv, q.nonfinite)
