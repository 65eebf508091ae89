"""Linear layers, forward."""

import numpy as np
import pytest

import fp8d
import raw
import reference
from reference import DTYPES, assert_identical, normal, sqnr_db

recipes = pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])


def product(x, weight, bias=None):
    y = x.astype(np.float64) @ weight.astype(np.float64).T
    return y if bias is None else y + bias.astype(np.float64)


def fp8_product(x, weight, bias=None):
    return product(reference.quantize(x).values, reference.quantize(weight).values, bias)


@recipes
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(512, 1024, 768), (5743, 15, 111), (33, 111, 15), (1, 4096, 17), (7, 1, 1), (16, 16, 16)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_product_of_the_dequantized_operands(session, recipe, m, k, n, has_bias):
    x, weight = normal((m, k), "bf16"), normal((n, k), "bf16", k**-0.5, seed=1)
    bias = normal(n, "bf16", seed=2) if has_bias else None
    y = session.linear("fc", weight, bias, recipe).forward(x)
    assert (y.shape, y.dtype) == ((m, n), x.dtype)
    assert sqnr_db(fp8_product(x, weight, bias), y) >= 50
    if recipe == "delayed":
        amaxes = {name: slot.open_amax for name, slot in session.slots().items()}
        assert amaxes == {"fc/input": np.abs(x).max(), "fc/weight": np.abs(weight).max()}


@recipes
def test_as_accurate_as_torchao(session, recipe):
    import torchao_reference as ao

    x, weight = ao.randn(512, 1024, dtype="bf16"), ao.randn(768, 1024, dtype="bf16", seed=1)
    exact = x.double() @ weight.double().T
    y = session.linear("fc", weight, recipe=recipe).forward(x)
    assert y.dtype == x.dtype
    theirs = sqnr_db(exact.numpy(), ao.linear(x, weight).double().numpy())
    assert sqnr_db(exact.numpy(), y.double().numpy()) == pytest.approx(theirs, abs=0.5)


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_input_and_output_type(session, dtype, out_dtype):
    x, weight = normal((2, 3, 5, 100), dtype), normal((50, 100), dtype, 0.1, seed=1)
    bias = normal(50, dtype, seed=2)
    y = session.linear("fc", weight, bias).forward(x, out_dtype=out_dtype)
    assert (y.shape, y.dtype) == ((2, 3, 5, 50), DTYPES[out_dtype])
    assert sqnr_db(fp8_product(x, weight, bias), y) >= 50


def test_transposed_operands_and_a_single_row(session):
    x, weight = normal((70, 40)).T, normal((70, 30), seed=1).T
    expected = session.linear("copy", weight.copy(), recipe="tensorwise").forward(x.copy())
    fc = session.linear("view", weight, recipe="tensorwise")
    assert_identical(fc.forward(x), expected)
    assert sqnr_db(fp8_product(x[0], weight), fc.forward(x[0])) >= 50


@recipes
def test_an_expert_with_no_tokens(session, recipe):
    fc = session.linear("fc", normal((24, 4096), "bf16"), normal(24, "bf16"), recipe)
    fc.forward(normal((2, 4096), "bf16"))
    session.step()
    before = {name: slot.history for name, slot in session.slots().items()}
    assert fc.forward(normal((0, 4096), "bf16")).shape == (0, 24)
    session.step()
    assert {name: slot.history for name, slot in session.slots().items()} == before


def test_delayed_scales_over_steps_and_weight_updates(session):
    inputs, weights = reference.DelayedSlot(), reference.DelayedSlot()
    fc = session.linear("fc", normal((48, 64)))
    for step, std in enumerate([1, 4, 0.5, 9]):
        x, weight = normal((32, 64), std=std, seed=step), normal((48, 64), std=std, seed=9 + step)
        fc.set_weights(weight)
        x8, w8 = inputs.quantize(x), weights.quantize(weight)
        y = fc.forward(x)
        assert sqnr_db(product(x8.values, w8.values), y) >= 50
        assert fc.clipped == x8.clipped + w8.clipped
        assert_identical(fc.forward(x), y, "the recomputed forward")
        for stepper in (session, inputs, weights):
            stepper.step()
    assert session.slot("fc/input").history == inputs.history
    assert session.slot("fc/weight").history == weights.history
    assert fc.info.weight_version == 5


def test_evaluation_leaves_no_trace(session):
    fc = session.linear("fc", normal((16, 16)))
    fc.forward(normal((4, 16)))
    session.step()
    before = session.state_dict()
    fc.forward(np.full((4, 16), 1e4, np.float32), record=False)
    assert fc.clipped == 64
    assert session.state_dict() == before


def test_a_nan_spoils_only_its_row(session):
    x = normal((4, 32))
    x[2, 5] = np.nan
    fc = session.linear("fc", normal((16, 32)))
    assert np.isnan(fc.forward(x)).sum(axis=1).tolist() == [0, 0, 16, 0]
    assert fc.nonfinite == 1


def test_replacing_the_bias_alone(session):
    x, weight, bias = normal((8, 32)), normal((16, 32), seed=1), normal(16, "bf16", 10, seed=2)
    fc = session.linear("fc", weight, np.zeros(16, np.float32))
    fc.set_weights(bias=bias)
    assert sqnr_db(fp8_product(x, weight, bias), fc.forward(x)) >= 50


def test_another_holder_finds_the_layer_and_close_frees_it(client, session):
    x, fc = normal((8, 32)), session.linear("fc", normal((16, 32)), recipe="tensorwise")
    with client.attach(session.id) as other:
        found = other.layer("fc")
        assert found.info == fp8d.LayerInfo("fc", "tensorwise", 32, 16, False, 1)
        assert_identical(found.forward(x), fc.forward(x))
        assert session.info().memory_bytes > 0
        fc.close()
        assert session.info().memory_bytes == 0
        for use in (lambda: found.forward(x), lambda: other.layer("fc")):
            with pytest.raises(fp8d.NotFoundError, match="fc"):
                use()


def test_refusals_leave_the_layer_as_it_was(session):
    x, fc = normal((8, 32)), session.linear("fc", normal((16, 32)))
    y, before = fc.forward(x), raw.snapshot(session)
    for error, cause, call in [
        (fp8d.AlreadyExistsError, "fc", lambda: session.linear("fc", x)),
        (fp8d.InvalidArgumentError, "recipe", lambda: session.linear("b", x, recipe="int4")),
        (fp8d.InvalidArgumentError, "weight", lambda: session.linear("b", normal(4))),
        (fp8d.InvalidArgumentError, "weight", lambda: session.linear("b", normal((0, 4)))),
        (fp8d.InvalidArgumentError, "bias", lambda: session.linear("b", x, normal(9))),
        (fp8d.InvalidArgumentError, "32", lambda: fc.forward(normal((8, 31)))),
        (fp8d.InvalidArgumentError, "float64", lambda: fc.forward(x, out_dtype=np.float64)),
        (fp8d.InvalidArgumentError, "weight", lambda: fc.set_weights(normal((32, 16)))),
        (fp8d.InvalidArgumentError, "bias", lambda: fc.set_weights(normal((16, 32)), normal(16))),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert raw.snapshot(session) == before
    assert_identical(fc.forward(x), y)


def test_memory_is_flat_over_1000_weight_updates(server, session):
    x, weight = normal((4, 64)), normal((64, 64))
    fc = session.linear("fc", weight)

    def memory_after(rounds):
        for _ in range(rounds):
            fc.set_weights(weight)
            fc.forward(x)
        used, cached = (server.metric("fp8d_memory_bytes", state=s) for s in ("used", "cached"))
        return session.info().memory_bytes, used + cached

    warm, end = memory_after(10), memory_after(1000)
    assert end[0] == warm[0]
    assert end[1] <= warm[1]
