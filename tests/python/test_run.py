"""Run: many operations in one round trip, all or nothing."""

import numpy as np
import pytest

import raw
import reference
from raw import run
from reference import assert_identical, normal


def floats(message):
    return np.frombuffer(message.data, np.float32).reshape(message.shape)


def test_results_stay_in_buffers_between_operations(stub, session):
    x = normal((8, 32))
    first = session.linear("first", normal((24, 32), seed=1))
    second = session.linear("second", normal((16, 24), seed=2))
    expected = second.forward(first.forward(x, record=False), record=False)
    hidden = raw.create_buffer(stub, session, 8 * 24 * 4)
    response = run(
        stub,
        session,
        {"forward": {"layer": "first", "input": raw.tensor(x), "output_to": raw.at(hidden)}},
        {"forward": {"layer": "second", "input": raw.in_buffer(hidden, [8, 24])}},
        {"step": {}},
    )
    assert_identical(floats(response.results[1].forward.output), expected)
    assert response.results[2].step.step == 1
    assert [len(slot.history) for slot in session.slots().values()] == [1, 1, 1, 1]


def test_a_forward_sees_the_weights_set_before_it(stub, session):
    session.linear("fc", np.ones((2, 4), np.float32), recipe="tensorwise")
    forward = {"forward": {"layer": "fc", "input": raw.ones(1, 4)}}
    update = {"set_weights": {"layer": "fc", "weight": raw.tensor(np.full((2, 4), 3))}}
    before, _, after = run(stub, session, forward, update, forward).results
    np.testing.assert_allclose(floats(before.forward.output), [[4, 4]], rtol=1e-3)
    np.testing.assert_allclose(floats(after.forward.output), [[12, 12]], rtol=1e-3)


@pytest.mark.parametrize(
    ("last", "code", "word"),
    [
        (
            [{"quantize": {"items": [{"input": raw.ones(4) | {"shape": [5]}}]}}],
            "INVALID_ARGUMENT",
            "20",
        ),
        ([{"forward": {"layer": "gone", "input": raw.ones(1, 4)}}], "NOT_FOUND", "gone"),
        ([{"step": {}}, {"observe": {}}], "INVALID_ARGUMENT", "last"),
        ([{"observe": {"session_id": "another"}}], "INVALID_ARGUMENT", "session"),
        ([{}], "INVALID_ARGUMENT", "operation"),
    ],
    ids=["byte count", "unknown layer", "step not last", "another session", "no kind"],
)
def test_a_bad_operation_undoes_the_whole_run(stub, session, last, code, word):
    x, fc = normal((2, 4)), session.linear("fc", normal((3, 4)))
    buffer = raw.create_buffer(stub, session, 4)
    y, before = fc.forward(x), raw.snapshot(session)
    with raw.refused(code, word):
        run(
            stub,
            session,
            {"quantize": {"items": [raw.delayed("x", [5]) | {"data_to": raw.at(buffer)}]}},
            {"observe": {"observations": [{"slot": "fc/input", "amax": 99}]}},
            {"set_weights": {"layer": "fc", "weight": raw.ones(3, 4)}},
            *last,
        )
    assert raw.snapshot(session) == before
    assert raw.read(stub, session, raw.at(buffer), 4) == bytes(4)
    assert_identical(fc.forward(x), y)


def temporary(name, shape):
    return {"dtype": raw.FP32, "shape": shape, "buffer": {"temporary": name}}


def test_a_retried_step_accumulates_once(stub, session):
    x, dy, fc = normal((8, 32)), normal((8, 16)), session.linear("fc", normal((16, 32)))
    operations = [
        raw.forward("fc", x, keep_as="h"),
        raw.backward("h", dy, weight_gradient="WEIGHT_GRADIENT_ACCUMULATE"),
        {"step": {}},
    ]
    first = run(stub, session, *operations)
    sums, before = fc.fetch_gradients(keep=True), raw.snapshot(session)
    assert sums.weight.any()
    assert run(stub, session, *operations) == first
    assert raw.snapshot(session) == before
    [fetched] = run(stub, session, {"fetch_gradients": {"layer": "fc"}}, step=1).results
    assert fetched.fetch_gradients.count == 1
    assert_identical(floats(fetched.fetch_gradients.grad_weight), sums.weight)


X, DY = np.ones((2, 4)), np.ones((2, 3))
BAD_OPERATIONS = {
    "missing handle": (raw.backward("gone", DY), "NOT_FOUND", "gone"),
    "used handle": (raw.backward("first", DY), "NOT_FOUND", "first"),
    "gradient's rows": (raw.backward("second", np.ones((5, 3))), "INVALID_ARGUMENT", "5"),
    "gradient's width": (raw.backward("second", np.ones((2, 7))), "INVALID_ARGUMENT", "7"),
    "through a layer": (
        raw.backward("second", DY, through={"handle": "third"}),
        "INVALID_ARGUMENT",
        "third",
    ),
    "no producer to defer": (
        raw.backward("second", DY, defer_producer=True),
        "INVALID_ARGUMENT",
        "producer",
    ),
    "no norm for a residual": (
        raw.backward("second", DY, grad_residual=raw.tensor(X)),
        "INVALID_ARGUMENT",
        "grad_residual",
    ),
    "keeping an evaluation": (
        raw.forward("fc", X, keep_as="h", read_only=True),
        "INVALID_ARGUMENT",
        "keep_as",
    ),
    "unmade temporary": (
        raw.forward("fc", X, input=temporary("unmade", [2, 4])),
        "INVALID_ARGUMENT",
        "unmade",
    ),
    "past a temporary's end": (
        raw.forward("fc", X, input=temporary("made", [900, 4])),
        "INVALID_ARGUMENT",
        "made",
    ),
    "temporary made twice": (
        raw.forward("fc", X, output_to={"temporary": "made"}),
        "INVALID_ARGUMENT",
        "made",
    ),
    "temporary made at an offset": (
        raw.forward("fc", X, output_to={"temporary": "new", "offset": 16}),
        "INVALID_ARGUMENT",
        "offset",
    ),
}


@pytest.mark.parametrize("case", BAD_OPERATIONS)
def test_a_bad_handle_or_temporary_undoes_the_whole_run(stub, session, case):
    last, code, word = BAD_OPERATIONS[case]
    fc = session.linear("fc", normal((3, 4)))
    run(stub, session, *(raw.forward("fc", X, keep_as=h) for h in ("first", "second", "third")))
    before = raw.snapshot(session)
    good = raw.backward(
        "first",
        DY,
        weight_gradient="WEIGHT_GRADIENT_ACCUMULATE",
        grad_input_to={"temporary": "made"},
    )
    with raw.refused(code, word):
        run(stub, session, good, last)
    assert raw.snapshot(session) == before
    assert not fc.fetch_gradients().weight.any()
    run(stub, session, good, raw.forward("fc", X, input=temporary("made", [2, 4])))
    assert fc.fetch_gradients().weight.all()


def test_the_timing_of_a_batch(stub, session, device):
    def timed_cast(count):
        batch = [normal((i + 1, 100), seed=i) for i in range(count)]
        items = [{"input": raw.tensor(x)} for x in batch]
        response = run(stub, session, {"quantize": {"items": items}}, report_timing=True)
        for x, result in zip(batch, response.results[0].quantize.tensors, strict=True):
            assert result.data.data == reference.quantize(x).data.tobytes()
        return response.timing

    few, many = timed_cast(2), timed_cast(200)
    assert {kernel.kernel for kernel in many.kernels} >= {"amax", "cast"}
    # The CPU has no launches to save, and times each tensor's passes apart.
    if device != "cpu":
        assert len(many.kernels) <= len(few.kernels)
    assert all(kernel.seconds > 0 for kernel in many.kernels)
    assert many.compute_seconds > 0


def test_passes_return_the_amaxes_that_they_recorded(stub, session):
    session.linear("fc", np.float32([[2, 0]]))
    results = raw.run(
        stub,
        session,
        {"quantize": {"items": [raw.delayed("other", [9])]}},
        raw.forward("fc", [[1, 3]], keep_as="h"),
        raw.forward("fc", [[1, 7]], read_only=True),
        raw.backward("h", [[5]]),
    ).results
    passes = results[1].forward, results[2].forward, results[3].backward
    recorded = [{o.slot: (o.format, o.amax) for o in each.recorded} for each in passes]
    assert recorded == [{"fc/input": (1, 3), "fc/weight": (1, 2)}, {}, {"fc/grad_output": (2, 5)}]


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_weight_that_is_given_in_fp8_is_used_as_it_is(stub, session, recipe, dtype):
    weight, x = reference.normal((48, 32), dtype), np.eye(32, dtype=np.float32)
    q = session.quantize(weight, scale=37.3)
    fc = session.linear("fc", weight, recipe=recipe)
    payload = {"dtype": raw.E4M3, "shape": weight.shape, "data": q.data.tobytes()}
    raw.run(
        stub, session, {"set_weights": {"layer": "fc", "weight": payload, "weight_scale": 37.3}}
    )
    np.testing.assert_allclose(fc.forward(x).T, q.dequantize(), rtol=1e-6)
    assert "fc/weight" not in session.slots()
    session.linear("rows", weight, recipe="rowwise")
    for fields, cause in [
        ({"layer": "rows", "weight": payload, "weight_scale": 1}, "recipe"),
        ({"layer": "fc", "weight": payload, "weight_scale": 0}, "between"),
        ({"layer": "fc", "weight": raw.ones(48, 32), "weight_scale": 1}, "e4m3"),
    ]:
        with raw.refused("INVALID_ARGUMENT", "weight_scale", cause):
            raw.run(stub, session, {"set_weights": fields})
