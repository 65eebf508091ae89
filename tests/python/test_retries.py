"""Retries of the call that committed the last step, where that call used layers."""

import grpc
import pytest

import raw
from fp8d.v1 import layer_pb2, run_pb2, session_pb2
from reference import normal

X, DY = normal((8, 32), seed=1), normal((8, 16), seed=2)
STEP = run_pb2.Operation(step=session_pb2.StepRequest())
FORWARD = run_pb2.Operation(
    forward=layer_pb2.ForwardRequest(layer="a", input=raw.tensor(X), keep_as="h")
)
ACCUMULATE = run_pb2.Operation(
    backward=layer_pb2.BackwardRequest(
        handle="h", grad_output=raw.tensor(DY), weight_gradient="WEIGHT_GRADIENT_ACCUMULATE"
    )
)
FETCH = run_pb2.Operation(fetch_gradients=layer_pb2.FetchGradientsRequest(layer="a"))


def set_weights(layer, seed):
    weight = raw.tensor(normal((16, 32), seed=seed))
    return run_pb2.Operation(set_weights=layer_pb2.SetWeightsRequest(layer=layer, weight=weight))


@pytest.fixture(params=["delayed", "rowwise"])
def call(request, stub, session):
    for name in "ab":
        session.linear(name, normal((16, 32)), recipe=request.param)
    return lambda *operations: stub.Run(
        run_pb2.RunRequest(session_id=session.id, operations=operations)
    )


def test_a_retry_of_a_whole_step_gives_the_same_results(call):
    step = (set_weights("a", 3), FORWARD, ACCUMULATE, FETCH, STEP)
    assert call(*step) == call(*step)


def test_another_call_is_no_retry_though_it_records_the_same_amaxes(call):
    call(set_weights("a", 3), STEP)
    for other in (set_weights("b", 3), set_weights("a", 4)):
        with raw.refused("ABORTED", "step 0", "step 1"):
            call(other, STEP)


@pytest.mark.parametrize(
    "operations",
    [(ACCUMULATE,), (FORWARD, set_weights("a", 3)), (FETCH, FORWARD, ACCUMULATE)],
    ids=["earlier handle", "replaced weight", "fetched first"],
)
def test_a_retry_that_would_give_other_results_says_that_it_has_committed(call, operations):
    call(FORWARD)
    call(*operations, STEP)
    with pytest.raises(grpc.RpcError) as refusal:
        call(*operations, STEP)
    assert refusal.value.code() == grpc.StatusCode.ABORTED
    assert ("fp8d-reason", "ALREADY_COMMITTED") in refusal.value.trailing_metadata()
    assert call(FETCH).results[0].fetch_gradients.count == (ACCUMULATE in operations)
