"""Past a limit, the refusal names its flag and changes nothing."""

import contextlib

import pytest

import fp8d
import raw
from fp8d.v1 import run_pb2
from reference import normal

LIMITS = {
    "max_message_bytes": 65536,
    "max_call_tensors": 4,
    "max_call_operations": 3,
    "max_rank": 3,
    "max_name_bytes": 20,
    "max_history_len": 32,
    "max_slots": 2,
    "max_sessions": 3,
    "max_session_bytes": 1 << 20,
    "max_session_objects": 9,
}


@pytest.fixture
def server(shared_server, device):
    return shared_server(device, max_lease="1h", **LIMITS)


def test_the_server_reports_its_limits(client):
    limits = client.info().limits
    assert {name: getattr(limits, name) for name in LIMITS} == LIMITS
    assert limits.max_lease_seconds == 3600


@pytest.mark.parametrize(
    ("flag", "items"),
    [
        ("max_call_tensors", [raw.delayed("x", [1])] * 5),
        ("max_rank", [{"input": raw.ones(1, 1, 1, 1)}]),
        ("max_name_bytes", [raw.delayed("n" * 21, [1])]),
        ("max_slots", [raw.delayed(name, [1]) for name in "abc"]),
        # The request fits; its 8,000 row scales do not.
        (
            "max_message_bytes",
            [raw.delayed("x", [1]), {"input": raw.ones(8000, 1), "granularity": "GRANULARITY_ROW"}],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_of_a_cast(stub, session, flag, items):
    before = raw.snapshot(session)
    with raw.refused("RESOURCE_EXHAUSTED", f"--{flag}"):
        raw.quantize(stub, items, session_id=session.id)
    assert raw.snapshot(session) == before


def test_an_oversized_request(stub):
    with raw.refused("RESOURCE_EXHAUSTED", "65536"):
        raw.quantize(stub, [{"input": raw.ones(20000)}])


def test_too_many_operations(stub):
    operation = {"compute_scales": {"tensors": [raw.ones(1)]}}
    assert len(stub.Run(run_pb2.RunRequest(operations=[operation] * 3)).results) == 3
    with raw.refused("RESOURCE_EXHAUSTED", "--max_call_operations"):
        stub.Run(run_pb2.RunRequest(operations=[operation] * 4))


def test_buffer_sizes(stub, session):
    buffer = raw.create_buffer(stub, session, 1 << 19)
    for size in ((1 << 19) + 1, 2**64 - 1):
        with raw.refused("RESOURCE_EXHAUSTED", "--max_session_bytes"):
            raw.create_buffer(stub, session, size)
    with raw.refused("RESOURCE_EXHAUSTED", "--max_message_bytes"):
        raw.read(stub, session, raw.at(buffer), 1 << 17)


def test_a_full_session_frees_what_the_failed_call_took(session):
    # The input fits and the payload after it does not.
    with pytest.raises(fp8d.ResourceExhaustedError, match="--max_session_bytes"):
        session.quantize(normal((500, 500)))
    assert session.info().memory_bytes == 0
    assert session.quantize(normal((200, 200))).data.shape == (200, 200)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"history_len": 33}, "max_history_len"),
        ({"lease": 3601}, "max_lease"),
        ({"label": "n" * 21}, "max_name_bytes"),
    ],
)
def test_limits_of_a_session(client, options, flag):
    with pytest.raises(fp8d.ResourceExhaustedError, match=f"--{flag}"):
        client.session(**options)
    assert client.sessions() == []


def test_too_many_sessions(client):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(client.session())
        with pytest.raises(fp8d.ResourceExhaustedError, match="--max_sessions"):
            client.session()
    with client.session() as session:
        assert [info.id for info in client.sessions()] == [session.id]
