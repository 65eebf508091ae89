"""The server's side of recovery, through a plain stub: call ids, instances and ids that move."""

import pytest

import raw
from fp8d.v1 import layer_pb2, run_pb2, session_pb2
from reference import normal

X = normal((16, 16), seed=1)
ACCUMULATE = (
    raw.forward("fc", X, keep_as="h"),
    raw.backward("h", X, weight_gradient="WEIGHT_GRADIENT_ACCUMULATE"),
)


@pytest.fixture
def run(stub, session):
    session.linear("fc", X)

    def send(call_id, *operations):
        request = run_pb2.RunRequest(session_id=session.id, operations=operations)
        return stub.Run(request, metadata=[("fp8d-call-id", call_id)])

    return send


def sum_count(stub, session):
    request = layer_pb2.FetchGradientsRequest(session_id=session.id, layer="fc", keep=True)
    return stub.FetchGradients(request).count


def test_a_call_takes_effect_once_for_each_id(stub, session, run):
    assert run("7.1", *ACCUMULATE) == run("7.1", *ACCUMULATE)
    assert sum_count(stub, session) == 1
    run("8.1", *ACCUMULATE), run("7.2", *ACCUMULATE), run("8.1", *ACCUMULATE)
    assert sum_count(stub, session) == 3


def test_a_call_that_arrives_after_its_callers_next_is_not_run(stub, session, run):
    run("7.2", *ACCUMULATE)
    with raw.refused("ABORTED", "later one"):
        run("7.1", *ACCUMULATE)
    assert sum_count(stub, session) == 1


def test_a_call_that_failed_may_be_sent_again(run):
    with raw.refused("NOT_FOUND"):
        run("7.1", ACCUMULATE[1])
    run("8.1", ACCUMULATE[0])
    assert run("7.1", ACCUMULATE[1]).results[0].backward.HasField("grad_input")


def test_a_step_whose_response_was_not_kept(shared_server):
    server = shared_server("cpu", max_kept_bytes=1)
    with server.client.session() as session:
        request, metadata = (
            session_pb2.StepRequest(session_id=session.id),
            [("fp8d-call-id", "7.1")],
        )
        assert [server.stub.Step(request, metadata=metadata).step for _ in range(2)] == [1, 1]


def test_an_id_that_was_given_to_another_call(run):
    run("7.1", *ACCUMULATE)
    with raw.refused("INVALID_ARGUMENT", "another call"):
        run("7.1", ACCUMULATE[0])


@pytest.mark.parametrize("call_id", ["", "7", "7.", "7.1.1", "-7.1", "a.b", f"{2**64}.1"])
def test_a_malformed_id(run, call_id):
    with raw.refused("INVALID_ARGUMENT", "fp8d-call-id"):
        run(call_id, *ACCUMULATE)


def test_a_call_for_another_instance_is_not_run(client, stub, session):
    step = session_pb2.StepRequest(session_id=session.id)
    with raw.refused("FAILED_PRECONDITION", "restarted"):
        stub.Step(step, metadata=[("fp8d-instance", "0" * 32)])
    assert session.info().step == 0
    assert stub.Step(step, metadata=[("fp8d-instance", client.info().instance_id)]).step == 1


def test_an_import_under_a_given_id(stub, session):
    state = stub.ExportSession(session_pb2.ExportSessionRequest(session_id=session.id)).state
    with raw.refused("ALREADY_EXISTS"):
        stub.ImportSession(session_pb2.ImportSessionRequest(session_id=session.id, state=state))
    with raw.refused("INVALID_ARGUMENT", "session_id"):
        stub.ImportSession(session_pb2.ImportSessionRequest(session_id="mine", state=state))
