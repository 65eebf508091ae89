"""Report: a trainer's counts and kernel times in the server's metrics."""

import math

import pytest

import raw
from fp8d.v1 import run_pb2

COUNTERS = {
    "elements": "fp8d_input_elements_total",
    "nonfinite": "fp8d_nonfinite_elements_total",
    "clipped": "fp8d_clipped_elements_total",
    "recasts": "fp8d_recasts_total",
}
OBSERVE = {"observe": {"observations": [{"slot": "fc/input", "amax": 3}]}}
STEP = {"step": {}}
CAST = {"kernel": "cast", "seconds": 2**-12, "bytes": 300}


def report(*kernels, device="DEVICE_KIND_CUDA", **counts):
    return {"report": {"device": device, "kernels": kernels, **counts}}


def trainer_samples(server):
    return [s for s in server.samples() if s.labels.get("device", "").startswith("trainer")]


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_a_report_shows_under_the_trainers_device(server, stub, session, kind):
    assert trainer_samples(server) == []
    counts = {"elements": 1000, "nonfinite": 2, "clipped": 3, "recasts": 4}
    matmul = {"kernel": "matmul", "seconds": 0.25, "bytes": 64, "flops": 4096}
    step = report(CAST, matmul, CAST, device=f"DEVICE_KIND_{kind.upper()}", **counts)
    raw.run(stub, session, OBSERVE, step, STEP)

    def metric(name, **labels):
        return server.metric(name, device=f"trainer:{kind}", **labels)

    for field, name in COUNTERS.items():
        assert metric(name) == server.metric(name) == counts[field]
    assert metric("fp8d_kernel_duration_seconds_count", kernel="cast") == 2
    assert metric("fp8d_kernel_duration_seconds_sum", kernel="cast") == 2**-11
    assert metric("fp8d_kernel_bytes_total", kernel="cast") == 600
    assert metric("fp8d_kernel_flops_total", kernel="matmul") == 4096
    assert {s.labels.get("kernel") for s in trainer_samples(server)} == {None, "cast", "matmul"}
    assert {s.labels["device"] for s in trainer_samples(server)} == {f"trainer:{kind}"}
    assert server.metric("fp8d_kernel_duration_seconds_count", device="cpu") == 0
    assert session.slot("fc/input").history == [3]


def test_a_kernel_that_the_server_does_not_know_is_passed_over(server, stub, session):
    newer = [CAST | {"kernel": name} for name in ("of_a_newer_engine", 'x"} 1\n', "")]
    [result] = raw.run(stub, session, report(*newer, CAST)).results
    assert result.report.unknown_kernels == 3
    assert {s.labels.get("kernel") for s in trainer_samples(server)} == {None, "cast"}
    assert server.metric("fp8d_kernel_duration_seconds_count") == 1


@pytest.mark.parametrize(
    ("operations", "metadata"),
    [((OBSERVE, report(CAST, recasts=1), STEP), []), ((report(CAST, recasts=1),), ["7.1"])],
    ids=["ends in Step", "has a call id"],
)
def test_a_retry_counts_nothing(server, stub, session, operations, metadata):
    request = run_pb2.RunRequest(session_id=session.id, operations=operations)
    metadata = [("fp8d-call-id", call_id) for call_id in metadata]
    assert stub.Run(request, metadata=metadata) == stub.Run(request, metadata=metadata)
    assert server.metric("fp8d_recasts_total") == 1
    assert server.metric("fp8d_kernel_duration_seconds_count") == 1


@pytest.mark.parametrize(
    ("code", "cause", "operations"),
    [
        *(
            ("INVALID_ARGUMENT", "kernel sample 1", [report(CAST, CAST | {"seconds": seconds})])
            for seconds in (-1e-9, math.nan, math.inf, 1e300)
        ),
        ("INVALID_ARGUMENT", "device kind is unspecified", [report(device=0)]),
        ("INVALID_ARGUMENT", "unknown device kind 9", [report(device=9)]),
        ("RESOURCE_EXHAUSTED", "4096", [report(*[CAST] * 4096), report(CAST)]),
        ("NOT_FOUND", "handle", [report(CAST, elements=1), raw.backward("none", [1])]),
    ],
)
def test_a_refused_run_counts_nothing(shared_server, code, cause, operations):
    server = shared_server("cpu")
    before = trainer_samples(server)
    with server.client.session() as session:
        with raw.refused(code, cause):
            raw.run(server.stub, session, OBSERVE, *operations, STEP)
        assert (session.info().step, session.slots()) == (0, {})
    assert trainer_samples(server) == before


def test_a_report_may_have_as_many_samples_as_the_limit(server, stub, session):
    raw.run(stub, session, report(*[CAST] * 4096))
    assert server.metric("fp8d_kernel_duration_seconds_count") == 4096


def test_a_report_needs_a_session(stub):
    with raw.refused("INVALID_ARGUMENT", "Report needs a session"):
        stub.Run(run_pb2.RunRequest(operations=[report(CAST)]))
