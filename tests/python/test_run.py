"""Run: many operations in one round trip, all or nothing."""

import numpy as np
import pytest

import raw
import reference
from fp8d.v1 import run_pb2
from reference import assert_identical, normal


def run(stub, session, *operations, **fields):
    return stub.Run(run_pb2.RunRequest(session_id=session.id, operations=operations, **fields))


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
