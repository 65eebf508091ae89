"""A request is authenticated, then counted, and only then parsed.

The cases come from the descriptors, so that a new method or field is tested too.
"""

import contextlib
import os
import re
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

import raw
from fp8d.v1 import quantize_pb2, service_pb2, session_pb2

MIB = 1 << 20
LARGEST = 256 * MIB - 256
TOKEN = "t" * 16
BEARER = [("authorization", "Bearer " + TOKEN)]
METHODS = service_pb2.DESCRIPTOR.services_by_name["Fp8Service"].methods
# A sanitizer's own memory is resident too, and it is many times slower.
MEASURED = "FP8D_SANITIZE" not in os.environ


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def header(fields, size):
    """What comes before `size` bytes that lie in these nested fields."""
    before = b""
    for field in reversed(fields):
        before = varint(field.number << 3 | 2) + varint(size + len(before)) + before
    return before


def paths(message, before=()):
    for field in message.fields:
        yield (*before, field)
        if field.message_type:
            yield from paths(field.message_type, (*before, field))


def cases(wanted):
    return [(m.name, path) for m in METHODS for path in paths(m.input_type) if wanted(path[-1])]


def is_counted(field):
    return field.is_repeated and field.full_name != "fp8d.v1.Floats.values"


def floods(path, size):
    """Requests of about `size` bytes with as many elements as fit, in each encoding."""
    *outer, field = path
    wire, width = {
        Field.TYPE_FLOAT: (5, 4),
        Field.TYPE_FIXED64: (1, 8),
        Field.TYPE_STRING: (2, 1),
        Field.TYPE_MESSAGE: (2, 1),
    }.get(field.type, (0, 1))
    element = varint(field.number << 3 | wire) + bytes(width)
    count = size // len(element)
    yield header(outer, count * len(element)) + element * count
    if wire != 2:
        yield header(path, size) + bytes(size)


@pytest.fixture
def server(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"tester {TOKEN}\n")
    # Each thread's stack and buffers count against the cap, so their number is fixed.
    return start_server(
        token_file=tmp_path / "tokens",
        credentials={"token": TOKEN},
        address_space=2048 * MIB if MEASURED else None,
        env=os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"},
        cpu_threads=2,
        max_message_bytes="256MiB",  # The default, unless the tests run in a small container.
    )


def send(server, method, request, metadata=BEARER):
    service = "" if "/" in method else "/fp8d.v1.Fp8Service/"
    return server.channel.unary_unary(service + method)(request, metadata=metadata, timeout=120)


def cpu_seconds(server):
    """Unlike the clock, this does not depend on the machine's load."""
    numbers = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(numbers[11]) + int(numbers[12])) / os.sysconf("SC_CLK_TCK")


def assert_cheaply_refused(server, method, request, code, word, metadata=BEARER):
    before = cpu_seconds(server)
    with raw.refused(code, word):
        send(server, method, request, metadata)
    if MEASURED:
        assert cpu_seconds(server) - before < 1, method
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 < 1024 * MIB, method


def test_every_count_is_bounded_wherever_it_is_nested(server):
    counted = cases(is_counted)
    assert len(counted) > 100
    for method, path in counted:
        # At two bytes an element, this passes the largest default, --max_slots.
        for request in floods(path, 600_000):
            with raw.refused("RESOURCE_EXHAUSTED", "over the limit", *(f.name for f in path)):
                send(server, method, request)


# Each field once, where it is nested deepest.
DEEPEST = {
    path[-1].full_name: (method, path)
    for method, path in sorted(cases(is_counted), key=lambda case: len(case[1]))
}


@pytest.mark.parametrize("field", DEEPEST)
def test_the_largest_request_past_a_count(server, field):
    method, path = DEEPEST[field]
    for request in floods(path, LARGEST):
        assert_cheaply_refused(server, method, request, "RESOURCE_EXHAUSTED", "over the limit")


@pytest.mark.parametrize(
    ("method", "piece"),
    [("GetServerInfo", b"\x78\x00"), ("Forward", b"\x4a\x00\x52\x00")],
    ids=["unknown", "two sides of a oneof"],
)
def test_the_largest_request_of_other_fields(server, method, piece):
    request = piece * (LARGEST // len(piece))
    assert_cheaply_refused(server, method, request, "RESOURCE_EXHAUSTED", "fields")


def test_the_largest_import_within_every_count(server):
    slot = session_pb2.SessionState(
        slots=[{"name": "x", "history": [1] * 4096}]
    ).SerializeToString()
    state = slot * (LARGEST // len(slot))
    request = b"\x0a" + varint(len(state)) + state
    # The message starts with the field's path only if the request was not parsed.
    assert_cheaply_refused(server, "ImportSession", request, "RESOURCE_EXHAUSTED", "state.slots[")


def test_the_largest_request_without_a_token(server):
    request = b"\x1a\x00" * (LARGEST // 2)
    for method in ("GetSession", "Observe", "Quantize"):
        assert_cheaply_refused(server, method, request, "UNAUTHENTICATED", "token", metadata=[])
    for method in METHODS:
        with raw.refused("UNAUTHENTICATED", "token"):
            send(server, method.name, b"\xff", metadata=[])


def test_the_largest_request_to_the_services_that_need_no_token(server):
    request = b"\x78\x00" * (LARGEST // 2)
    for method in ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"):
        assert_cheaply_refused(server, method, request, "RESOURCE_EXHAUSTED", "limit", metadata=[])
    for version in ("v1", "v1alpha"):
        method = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        assert_cheaply_refused(server, method, request, "RESOURCE_EXHAUSTED", "limit", metadata=[])
        list_services = b"\x3a\x00"
        replies = server.channel.stream_stream(method)(iter([list_services] * 3))
        assert [b"fp8d.v1.Fp8Service" in reply for reply in replies] == [True] * 3


def test_many_of_the_largest_requests_for_health_at_once(server):
    method, request = "/grpc.health.v1.Health/Check", b"\x78\x00" * (LARGEST // 2)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with contextlib.ExitStack() as stack:
        channels = [
            stack.enter_context(grpc.insecure_channel(server.address, options)) for _ in range(8)
        ]
        calls = [channel.unary_unary(method).future(request, timeout=120) for channel in channels]
        assert send(server, method, b"", metadata=[]) == b"\x08\x01"
        assert {call.code().name for call in calls} <= {"RESOURCE_EXHAUSTED", "CANCELLED"}
    assert_cheaply_refused(server, method, request, "RESOURCE_EXHAUSTED", "limit", metadata=[])


def test_health_can_be_watched(server):
    method, serving, stopping = "/grpc.health.v1.Health/Watch", b"\x08\x01", b"\x08\x02"
    left, kept = (server.channel.unary_stream(method)(b"", timeout=60) for _ in range(2))
    assert (next(left), next(kept)) == (serving, serving)
    left.cancel()
    server.process.terminate()
    assert next(kept) == stopping
    kept.cancel()
    assert server.process.wait(20) == 0


def test_every_string_must_be_short_and_utf8(server):
    log = server.log()
    for method, path in cases(lambda field: field.type == Field.TYPE_STRING):
        with raw.refused("INVALID_ARGUMENT", "UTF-8", path[-1].name):
            send(server, method, header(path, 3) + b"a\xc0\xaf")
        with raw.refused("RESOURCE_EXHAUSTED", "--max_name_bytes"):
            send(server, method, header(path, 2000) + b"n" * 2000)
    assert server.log() == log


@pytest.mark.parametrize("request_", [b"\xff", b"\x00", b"\x0a\x05ab", b"\x7b\x7c", b"\x7d\x00"])
def test_bytes_that_are_no_message(server, request_):
    for method in METHODS:
        with raw.refused("INVALID_ARGUMENT", "not a message"):
            send(server, method.name, request_)


def test_unknown_fields_and_unpacked_floats_are_taken(server):
    values = np.zeros(100_000, [("tag", "u1"), ("value", "<f4")])
    values["tag"], values["value"][-1] = 1 << 3 | 5, 7
    tensor = b"\x08\x01\x10" + varint(len(values)) + b"\x32" + varint(values.nbytes)
    tensor += values.tobytes()
    request = b"\x78\x01\x12" + varint(len(tensor)) + tensor
    reply = send(server, "ComputeScales", request)
    assert quantize_pb2.ComputeScalesResponse.FromString(reply).amax == [7]


def test_hidden_characters_are_escaped(server):
    name = "é名\u202e\u009b\u2066\u2028\x1b"
    shown = r'"é名\342\200\256\302\233\342\201\246\342\200\250\033"'
    request = quantize_pb2.QuantizeRequest(items=[{"name": name}])
    with raw.refused("INVALID_ARGUMENT", shown):
        server.stub.Quantize(request, metadata=BEARER)
    server.client.session(lease=0.1, keep_alive=False, label=name)
    assert raw.eventually(lambda: shown in server.log())
