"""Bytes and scales against torchao itself."""

import pytest

import torchao_reference as ao
from torchao_reference import assert_same_bits, randn, torch


def magnitudes(dtype):
    if dtype == "fp16":
        return [0, 1e-7, 1e-4, 0.02, 1, 300, 1e4]
    return [0, 1e-37, 1e-13, 1e-6, 0.02, 1, 3e4, 1e20, 1e37]


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("format", ao.FP8)
@pytest.mark.parametrize("dtype", ao.DTYPES)
@pytest.mark.parametrize("granularity", ["tensor", "row", "column"])
def test_dynamic_cast(client, granularity, dtype, format, pow2):
    batch = {
        f"std {std}": randn(67, 131, dtype=dtype, std=std, seed=seed)
        for seed, std in enumerate(magnitudes(dtype))
    }
    results = client.quantize(batch, format=format, granularity=granularity, pow2=pow2)
    for name, x in batch.items():
        data, scale = ao.cast(x, format, granularity, pow2)
        assert_same_bits(results[name].scale, scale, name)
        assert_same_bits(results[name].scale_inv, scale.reciprocal(), name)
        assert_same_bits(results[name].data, data, name)


# torchao 0.18 casts unscaled where the scale byte is 0, so the smallest magnitudes are left to
# test_casts.py; it has no FP16 input.
@pytest.mark.parametrize("format", ao.FP8)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_mx_cast(client, dtype, format):
    batch = {
        f"std {std}": randn(67, 160, dtype=dtype, std=std, seed=seed)
        for seed, std in enumerate([0, 1e-30, 1e-6, 0.02, 1, 3e4, 1e20, 1e37])
    }
    for name, q in client.quantize(batch, format=format, granularity="mx").items():
        data, e8m0 = ao.cast_mx(batch[name], format)
        assert_same_bits(q.e8m0, e8m0, name)
        assert_same_bits(q.scale_inv, e8m0.float(), name)
        assert_same_bits(q.data, data, name)


@pytest.mark.parametrize("format", ao.FP8)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_finite_16_bit_pattern(client, dtype, format):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(ao.DTYPES[dtype])
    x = x[x.isfinite()]
    largest = torch.finfo(ao.FP8[format]).max
    expected = x.float().clamp(-largest, largest).to(ao.FP8[format])
    assert_same_bits(client.quantize(x, format=format, scale=1.0).data, expected)
