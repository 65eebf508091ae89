"""torchao's own casts. Importing this skips the test module if torchao is missing."""

import dataclasses

import pytest

torch = pytest.importorskip("torch")
config = pytest.importorskip("torchao.float8.config")
scaling = pytest.importorskip("torchao.float8.float8_scaling_utils")
training = pytest.importorskip("torchao.float8.float8_training_tensor")
float8_linear = pytest.importorskip("torchao.float8.float8_linear")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def randn(*shape, dtype="fp32", std=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * std).to(DTYPES[dtype])


def cast(x, format="e4m3", granularity="tensor", pow2=False):
    """The payload and its scale."""
    axis = {"tensor": None, "row": -1, "column": 0}[granularity]
    kinds = config.ScalingGranularity
    result = scaling.hp_tensor_to_float8_dynamic(
        x,
        FP8[format],
        training.LinearMMConfig(),
        scaling_granularity=kinds.TENSORWISE if axis is None else kinds.AXISWISE,
        axiswise_dim=axis,
        round_scales_to_power_of_2=pow2,
    )
    return result._data, result._scale


def cast_with_amax(x, amax):
    """The E4M3 payload and the scale that `amax` gives it."""
    scale = pytest.importorskip("torchao.float8.float8_utils").amax_to_scale(amax, FP8["e4m3"])
    result = training.hp_tensor_and_scale_to_float8(
        x, scale, FP8["e4m3"], training.LinearMMConfig(), training.GemmInputRole.INPUT
    )
    return result._data, scale


def cast_mx(x, format):
    """The payload and its E8M0 scales."""
    e8m0, data = mx.to_mx(x, FP8[format], 32, mx.ScaleCalculationMode.RCEIL)
    return data, e8m0


def linear(x, weight, bias=None):
    """The tensorwise product, with the accumulation done in FP64."""
    (x8, x_scale), (w8, w_scale) = cast(x), cast(weight)
    y = (x8.double() / x_scale) @ (w8.double() / w_scale).T
    return (y if bias is None else y + bias.double()).to(x.dtype)


def train_linear(recipe, x, weight, dy):
    """Y, dX and dW of the emulated Float8Linear, from NumPy's BF16 and as NumPy's FP32."""
    x, weight, dy = (torch.from_numpy(t.astype("float32")).bfloat16() for t in (x, weight, dy))
    plain = torch.nn.Linear(*weight.T.shape, bias=False, device="meta")
    plain.weight = torch.nn.Parameter(weight)
    settings = dataclasses.replace(config.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    y = float8_linear.Float8Linear.from_float(plain, settings)(x.requires_grad_())
    y.backward(dy)
    return [t.detach().float().numpy() for t in (y, x.grad, plain.weight.grad)]


def assert_same_bits(actual, expected, what=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    left, right = (t.contiguous().reshape(-1).view(torch.uint8) for t in (actual, expected))
    assert torch.equal(left, right), f"{what}: {int((left != right).sum())} bytes differ"
