"""Y, dX, dW and db of every recipe, at both accuracy bars."""

import functools

import numpy as np
import pytest

import layer_reference as layers
from layer_reference import assert_accurate, assert_all_identical, every_recipe, operands, run
from reference import DTYPES, normal, sqnr_db

LARGE = 512, 1024, 768
ODD = [(5743, 15, 111), (33, 111, 15), (1, 4096, 17), (7, 1, 1), (16, 16, 16), (130, 257, 129)]


@functools.cache
def expected(recipe, shape):
    return layers.both(recipe, *operands(*shape))


def precise_layer(session, weight, bias, recipe, name="fc"):
    return session.linear(name, weight, bias, recipe, fast_output=False)


@every_recipe
@pytest.mark.parametrize("shape", [LARGE, *ODD], ids=str)
def test_the_products_of_the_dequantized_operands(session, recipe, shape):
    x, weight, bias, dy = operands(*shape)
    results = run(precise_layer(session, weight, bias, recipe), x, dy)
    assert {result.dtype for result in results} == {x.dtype}
    assert_accurate(results, expected(recipe, shape))
    amaxes = {name: slot.open_amax for name, slot in session.slots().items()}
    cast = {"fc/input": x, "fc/weight": weight, "fc/grad_output": dy} if recipe == "delayed" else {}
    assert amaxes == {name: np.abs(tensor).max() for name, tensor in cast.items()}


@every_recipe
def test_as_accurate_as_torchao(session, recipe):
    x, weight, _, dy = operands(*LARGE)
    ours = run(session.linear("fc", weight, recipe=recipe), x, dy)
    for name, exact, a, b in zip(layers.NAMES[:3], unquantized(), ours, peer(recipe), strict=False):
        assert sqnr_db(exact, a) == pytest.approx(sqnr_db(exact, b), abs=0.5), name


@functools.cache
def unquantized():
    x, weight, _, dy = operands(*LARGE)
    return layers.both("exact", x, weight, None, dy)


@functools.cache
def peer(recipe):
    """torchao's results; for the recipes that it lacks, the reference's, rounded to BF16."""
    x, weight, _, dy = operands(*LARGE)
    if recipe in ("blockwise", "bf16"):
        return [layers.bf16(result) for result in layers.both(recipe, x, weight, None, dy)[:3]]
    import torchao_reference as ao

    return ao.train_linear(recipe.replace("delayed", "tensorwise"), x, weight, dy)


@every_recipe
def test_magnitudes_that_differ_by_row_and_column(session, recipe):
    """A scale that is applied along the wrong axis goes unnoticed on uniform data."""
    x, weight, _, dy = operands(260, 300, 140, "fp32")
    for seed, tensor in enumerate((x, weight, dy)):
        tensor *= np.exp(normal((len(tensor), 1), seed=seed) + normal(tensor.shape[1], seed=seed))
    results = run(precise_layer(session, weight, None, recipe), x, dy)
    assert_accurate(results, layers.both(recipe, x, weight, None, dy))


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_input_and_output_type(session, recipe, dtype):
    x, weight, bias, dy = operands(30, 100, 50, dtype)
    x, fc = x.reshape(2, 3, 5, 100), precise_layer(session, weight, bias, recipe)
    for other, numpy_type in DTYPES.items():
        grad = dy.reshape(2, 3, 5, 50).astype(numpy_type)
        results = fc.forward(x, out_dtype=other), *fc.backward(grad, grad_dtype=other)
        assert [r.dtype for r in results] == [numpy_type, x.dtype, numpy_type, numpy_type]
        assert_accurate(results, layers.both(recipe, x, weight, bias, grad))


@every_recipe
def test_views_give_the_results_of_their_copies(session, recipe):
    x, weight, bias, dy = operands(40, 150, 30)
    copied = run(session.linear("copy", weight, bias, recipe), x, dy)
    fc = session.linear("view", np.asfortranarray(weight), bias, recipe)
    assert_all_identical(run(fc, np.asfortranarray(x), np.asfortranarray(dy)), copied)
    assert_all_identical(run(fc, x.repeat(2, axis=1)[:, 1::2], dy.repeat(2, axis=0)[::2]), copied)


@every_recipe
def test_a_vector_is_one_row(session, recipe):
    [x], weight, bias, [dy] = operands(1, 70, 30)
    results = run(precise_layer(session, weight, bias, recipe), x, dy)
    assert_accurate(results, layers.both(recipe, x, weight, bias, dy))


@every_recipe
def test_an_expert_with_no_tokens(session, recipe):
    x, weight, bias, dy = operands(2, 4096, 24)
    fc = session.linear("fc", weight, bias, recipe)
    run(fc, x, dy)
    session.step()
    before = {name: slot.history for name, slot in session.slots().items()}
    assert_all_identical(run(fc, x[:0], dy[:0]), map(np.zeros_like, (dy[:0], x[:0], weight, bias)))
    session.step()
    assert {name: slot.history for name, slot in session.slots().items()} == before


@every_recipe
def test_zeros_give_zeros(session, recipe):
    x, weight, bias, dy = map(np.zeros_like, operands(20, 140, 24))
    for result in run(session.linear("fc", weight, bias, recipe), x, dy):
        assert not result.astype(np.float32).any()


@every_recipe
def test_a_nan_spoils_only_its_row(session, recipe):
    x, weight, _, dy = operands(4, 32, 16, "fp32")
    x[2, 5], dy[1, 3] = np.nan, np.nan
    fc = session.linear("fc", weight, recipe=recipe)
    assert np.isnan(fc.forward(x)).sum(axis=1).tolist() == [0, 0, 16, 0]
    counts = [fc.nonfinite]
    assert np.isnan(fc.backward(dy).input).sum(axis=1).tolist() == [0, 32, 0, 0]
    if recipe != "bf16":
        assert [*counts, fc.nonfinite] == [1, 1]


def test_each_recipes_default_options(session):
    for recipe in layers.RECIPES:
        info = session.linear(recipe, normal((4, 4)), recipe=recipe).info
        scalings = {info.input_scaling, info.weight_scaling, info.grad_output_scaling}
        assert scalings == {"delayed" if recipe == "delayed" else "dynamic"}
        assert info.fast_output == (recipe not in ("blockwise", "bf16"))
        assert not info.fast_grad_input
        assert not info.fast_grad_weight


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fast_accumulation_loses_little(session, recipe):
    x, weight, bias, dy = operands(*LARGE)
    fc = session.linear("fc", weight, bias, recipe, fast_grad_input=True, fast_grad_weight=True)
    assert (fc.info.fast_grad_input, fc.info.fast_grad_weight) == (True, True)
    for ours, exact, precise in zip(
        run(fc, x, dy)[1:3], unquantized()[1:3], expected(recipe, LARGE)[1:3], strict=True
    ):
        assert sqnr_db(exact, ours) == pytest.approx(sqnr_db(exact, precise), abs=0.5)
