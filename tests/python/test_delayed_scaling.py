"""The five rules of delayed scaling."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fp8d
import raw
import reference
from fp8d.v1 import run_pb2, session_pb2
from reference import assert_identical, assert_matches, normal


def with_amax(amax):
    return np.array([amax, -0.25], np.float32)


def commit(session, slot, *amaxes):
    for amax in amaxes:
        session.observe({slot: amax})
        session.step()


@pytest.mark.parametrize("format", reference.FP8)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"history_len": 1},
        {"history_len": 3, "margin": 2},
        {"history_len": 4, "algorithm": "most_recent"},
        {"history_len": 1024, "initial_scale": 1.0},
    ],
    ids=str,
)
def test_a_run_follows_the_reference(client, options, format):
    rng = np.random.default_rng(0)
    slots = {dtype: reference.DelayedSlot(format, **options) for dtype in reference.DTYPES}
    with client.session(**options) as session:
        for step in range(20):
            for micro_batch in range(2):
                std = 10 ** rng.uniform(-2, 2)
                batch = {d: normal((19, 111), d, std, seed=2 * step + micro_batch) for d in slots}
                results = session.quantize(batch, format=format, delayed=True, layout="both")
                for name, slot in slots.items():
                    assert_matches(results[name], slot.quantize(batch[name]))
            assert session.step() == step + 1
            for name, slot in slots.items():
                slot.step()
                assert session.slot(name).history == slot.history


def test_the_scale_comes_from_the_history_alone(session):
    commit(session, "x", 1)
    q = session.quantize(with_amax(1000), delayed="x")
    assert (q.scale, q.amax, q.data[0], q.clipped) == (448, 1000, 0x7E, 1)
    assert session.quantize(with_amax(1), delayed="x").scale == 448


def test_the_first_step_is_dynamic_with_the_margin(client):
    with client.session(margin=1) as session:
        q = session.quantize(with_amax(1e4), delayed="x")
        assert (q.scale, q.clipped) == (np.float32(448 / 1e4 / 2), 0)
        assert session.slot("x") == fp8d.Slot("x", "e4m3", [], 1e4, None)


def test_a_recomputed_cast_counts_once(session):
    commit(session, "x", 2)
    first, again = (session.quantize(with_amax(3), delayed="x") for _ in range(2))
    session.step()
    assert_identical(first.data, again.data)
    assert session.slot("x").history == [2, 3]


def test_two_shards_share_a_scale(client, session):
    shards = [with_amax(1), with_amax(8)]
    with client.attach(session.id) as other:
        ranks = [session, other]
        for rank, shard in zip(ranks, shards, strict=True):
            rank.observe({"w": rank.compute_scales(shard).amax})
        assert [rank.step() for rank in ranks] == [1, 1]
        for rank, shard in zip(ranks, shards, strict=True):
            assert rank.quantize(shard, delayed="w").scale == 56
    assert session.slot("w").history == [8]


def test_evaluation_leaves_no_trace(session):
    commit(session, "x", 1)
    before = session.state_dict()
    results = session.quantize(
        {"x": with_amax(1e4), "new": with_amax(2)}, delayed=True, record=False
    )
    assert (results["x"].scale, results["new"].scale) == (448, 224)
    assert session.state_dict() == before


def test_infinity_is_counted_and_never_stored(session):
    for amax, nonfinite in [(1, 0), (np.inf, 1), (100, 0)]:
        assert session.quantize(np.float32([amax]), delayed="x").nonfinite == nonfinite
        session.step()
    assert session.slot("x").history == [1, 100]
    assert session.quantize(with_amax(1), delayed="x").scale == np.float32(4.48)


def test_observe_drops_what_is_not_finite(session):
    assert session.observe({"a": np.nan, "b": np.inf, "c": np.float32(3)}, format="e5m2") == 2
    session.step()
    assert [slot.history for slot in session.slots().values() if slot.history] == [[3]]
    assert session.slot("c").scale == np.float32(57344 / 3)


def test_idle_and_zero_slots_keep_their_history(session):
    session.observe({"idle": 1, "zero": 2, "busy": 3})
    session.step()
    session.quantize({"zero": np.zeros(4, np.float32), "busy": with_amax(4)}, delayed=True)
    session.step()
    histories = {name: slot.history for name, slot in session.slots().items()}
    assert histories == {"idle": [1], "zero": [2], "busy": [3, 4]}


def test_a_history_of_1024_forgets_its_oldest_entry(client):
    with client.session(history_len=1024) as session:
        commit(session, "x", 448, *[1] * 1023)
        assert session.slot("x").scale == 1
        commit(session, "x", 1)
        assert session.slot("x").scale == 448


def test_a_retried_step_commits_nothing(stub, session):
    commit(session, "x", 1)
    session.observe({"x": 5})
    before = session.state_dict()
    assert stub.Step(session_pb2.StepRequest(session_id=session.id, step=0)).step == 1
    assert session.state_dict() == before


@pytest.mark.parametrize("history", [[], [2]], ids=["first step", "later step"])
def test_a_retried_run_gives_the_same_result(stub, session, history):
    commit(session, "x", *history)
    operations = [{"quantize": {"items": [raw.delayed("x", [7, -3])]}}, {"step": {}}]
    request = run_pb2.RunRequest(session_id=session.id, step=len(history), operations=operations)
    first = stub.Run(request)
    committed = session.state_dict()
    assert stub.Run(request) == first
    assert session.state_dict() == committed
    assert session.slot("x").history == [*history, 7]


@pytest.mark.parametrize("step", [0, 11, 12, 14, 99])
def test_any_other_step_is_refused_with_both_numbers(stub, session, step):
    commit(session, "x", *[1] * 13)
    before = session.state_dict()
    fields = {"session_id": session.id, "step": step}
    with raw.refused("ABORTED", str(step), "13"):
        raw.quantize(stub, [raw.delayed("x", [9])], **fields)
    with raw.refused("ABORTED", str(step), "13"):
        stub.Observe(session_pb2.ObserveRequest(observations=[{"slot": "x", "amax": 9}], **fields))
    if step != 12:
        with raw.refused("ABORTED", str(step), "13"):
            stub.Step(session_pb2.StepRequest(**fields))
    assert session.state_dict() == before


def test_a_holder_that_fell_behind_catches_up(client, session):
    with client.attach(session.id) as behind:
        commit(session, "x", 1, 2)
        with pytest.raises(fp8d.StaleStepError):
            behind.quantize(with_amax(1), delayed="x")
        assert behind.refresh() == behind.step_number == 2
        assert behind.quantize(with_amax(1), delayed="x").scale == 224


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: session.quantize(with_amax(i), delayed="x"), range(1, 65)))
        steps = list(pool.map(lambda _: session.step(), range(32)))
    assert sorted(steps) == list(range(1, 33))
    assert session.slot("x").history == [64]
