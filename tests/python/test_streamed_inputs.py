"""Inputs that the server reads while their client is still writing them."""

import time

import numpy as np
import pytest

import fp8d
import raw
from fp8d._transport import host_copy
from fp8d.v1 import buffer_pb2
from raw import at, in_buffer, refused
from reference import assert_identical, normal
from test_handover import folder, share  # noqa: F401

SHAPE = (2051, 2053)
SIZE = 4 * SHAPE[0] * SHAPE[1]
# Where the count of written bytes and the result lie, behind the input.
PROGRESS, RESULT = 17 << 20, 18 << 20


@pytest.fixture(scope="module")
def x():
    return normal(SHAPE)


@pytest.fixture
def server(shared_server, device, folder):  # noqa: F811
    return shared_server(device, listen=f"unix:{folder}/{device[:3]}")


@pytest.fixture
def plain(server):
    """A second session, whose tensors travel in messages."""
    with fp8d.connect(server.address, transport="network") as client, client.session() as session:
        yield session


class Streamer:
    """A client of one's own, whose input is written up to a count that the test sets."""

    def __init__(self, server, session):
        self.session, self.stub = session, server.stub
        self.buffer, self.memory = share(server, session, 24 << 20)

    def write(self, x, count):
        self.memory[:SIZE] = 0xFF
        self.memory[:count] = x.view(np.uint8).ravel()[:count]
        self.memory[PROGRESS : PROGRESS + 8].view(np.uint64)[0] = count

    def input(self, shape=SHAPE, progress=PROGRESS):
        tensor = in_buffer(self.buffer, shape)
        tensor["buffer"]["progress_offset"] = progress
        return tensor

    def quantize(self, *items):
        step = self.session.step_number
        return raw.quantize(self.stub, items, session_id=self.session.id, step=step).tensors


@pytest.fixture
def streamer(server, session):
    return Streamer(server, session)


def reason(caught):
    return dict(caught.value.trailing_metadata())["fp8d-reason"]


@pytest.mark.parametrize("written", [0, 9 << 20, SIZE - 1])
@pytest.mark.parametrize(
    "options", [{"delayed": {"slot": "x"}}, {}, {"granularity": "GRANULARITY_ROW"}], ids=str
)
def test_a_late_input_changes_nothing(session, streamer, x, written, options):
    session.quantize(x[:1], delayed="x")
    session.step()
    before = raw.snapshot(session)
    item = {"input": streamer.input(), "data_to": at(streamer.buffer, RESULT), **options}
    streamer.write(x, written)
    with refused("FAILED_PRECONDITION", f"{written} of its {SIZE} bytes") as caught:
        streamer.quantize(item)
    assert reason(caught) == "INPUT_LATE"
    assert raw.snapshot(session) == before

    streamer.write(x, SIZE)
    [result] = streamer.quantize(item)
    [expected] = streamer.quantize(
        {"input": raw.tensor(x), "data_to": at(streamer.buffer), **options}
    )
    assert (result.tensor_scale, result.clipped) == (expected.tensor_scale, expected.clipped)
    assert np.array_equal(streamer.memory[RESULT:][: x.size], streamer.memory[: x.size])


def test_a_late_input_of_a_later_operation_spoils_no_sums(session, streamer, x):
    layer = session.linear("fc", normal((SHAPE[1], 16)))
    inputs = normal((SHAPE[0], 16))
    layer.backward(layer.forward(inputs), accumulate=True)
    expected = layer.fetch_gradients().weight
    layer.backward(layer.forward(inputs), accumulate=True)
    streamer.write(x, SIZE // 2)
    forward = raw.forward("fc", inputs, keep_as="h", output_to={"temporary": "y"})
    accumulate = "WEIGHT_GRADIENT_ACCUMULATE"
    backward = {"handle": "h", "grad_output": streamer.input(), "weight_gradient": accumulate}
    with refused("FAILED_PRECONDITION") as caught:
        raw.run(streamer.stub, session, forward, {"backward": backward})
    assert reason(caught) == "INPUT_LATE"
    assert_identical(layer.fetch_gradients().weight, expected)


def test_a_small_call_streams_only_what_is_whole(streamer, x):
    item = {"input": streamer.input((1024,))}
    streamer.write(x, 4095)
    with refused("FAILED_PRECONDITION", "4095 of its 4096 bytes"):
        streamer.quantize(item)
    streamer.write(x, 4096)
    assert streamer.quantize(item)[0].tensor_scale.amax == abs(x[0, :1024]).max()


def test_a_count_past_the_end_reads_no_further(streamer, x):
    streamer.write(x, SIZE)
    streamer.memory[SIZE : PROGRESS + 8] = 0x7F
    assert streamer.quantize({"input": streamer.input()})[0].tensor_scale.amax == abs(x).max()


def test_bad_streams_are_refused(session, streamer):
    for progress in PROGRESS + 4, 24 << 20, 2**64 - 8, 8:
        with refused("INVALID_ARGUMENT", f"progress_offset {progress}"):
            streamer.quantize({"input": streamer.input(progress=progress)})
    with refused("INVALID_ARGUMENT", "a chunk cannot"):
        raw.read(streamer.stub, session, streamer.input()["buffer"], 8)
    with refused("INVALID_ARGUMENT", "only one input"):
        streamer.quantize({"input": streamer.input()}, {"input": streamer.input()})
    with refused("INVALID_ARGUMENT", "overlaps"):
        streamer.quantize({"input": streamer.input(), "data_to": at(streamer.buffer, PROGRESS)})
    with refused("INVALID_ARGUMENT", "only for an input in a SHARED_HOST buffer"):
        streamer.quantize({"input": raw.ones(4), "data_to": streamer.input()["buffer"]})

    request = buffer_pb2.CreateBufferRequest(session_id=session.id, size=24 << 20)
    private = streamer.stub.CreateBuffer(request)
    assert not private.streams
    streamer.buffer = private.buffer_id
    with refused("INVALID_ARGUMENT", "only for an input in a SHARED_HOST buffer"):
        streamer.quantize({"input": streamer.input()})


CASTS = {
    "delayed": {"delayed": "x"},
    "guarded": {"delayed": "x", "guard": True},
    "given": {"scale": 200.0, "statistics": True},
    "dynamic": {"layout": "both"},
    "mx": {"granularity": "mx"},
    "norm": {"norm": fp8d.RMSNorm(normal(SHAPE[1]), residual=normal(SHAPE, seed=1))},
}


@pytest.mark.parametrize("name", CASTS)
def test_each_call_reads_its_own_input(session, plain, x, name):
    """They take turns in the same memory, so a read that came too early would show."""
    for step, values in enumerate([x, -2 * x, np.asfortranarray(3 * x), x[::-1, ::-1]]):
        q, expected = (each.quantize(values, **CASTS[name]) for each in (session, plain))
        for field in "data", "transposed", "scale", "amax", "residual_sum":
            assert_identical(getattr(q, field), getattr(expected, field), f"{field} {step}")
        assert (q.clipped, q.recast) == (expected.clipped, expected.recast)
        assert session.compute_scales(values / 4) == plain.compute_scales(values / 4)
        plain.step()
        session.step()


def test_a_slow_copy_is_sent_again_once(server, session, plain, x, monkeypatch):
    def refusals():
        return server.metric("fp8d_calls_total", method="Quantize", code="FAILED_PRECONDITION")

    def held_up(copy):
        assert raw.eventually(lambda: refusals() > before)
        work(copy)

    before, work = refusals(), host_copy.HostCopy._work
    monkeypatch.setattr(host_copy.HostCopy, "_work", held_up)
    assert_identical(session.quantize(x, delayed="x").data, plain.quantize(x).data)
    assert refusals() == before + 1
    assert session.slot("x").open_amax == abs(x).max()


def test_a_view_that_must_be_gathered_is_whole_before_the_call(server, session, plain, monkeypatch):
    def held_up(copy):
        time.sleep(0.1)
        work(copy)

    view, work = normal((2, 1024, 2051)).transpose(0, 2, 1), host_copy.HostCopy._work
    before = server.metric("fp8d_calls_total", code="FAILED_PRECONDITION")
    monkeypatch.setattr(host_copy.HostCopy, "_work", held_up)
    assert_identical(session.quantize(view).data, plain.quantize(view).data)
    assert server.metric("fp8d_calls_total", code="FAILED_PRECONDITION") == before


def test_a_failed_copy_is_never_counted_as_whole(session, x, monkeypatch):
    def with_a_bad_piece(piece, limit):
        pieces = list(split(piece, limit))
        return [*pieces[:2], pieces[2]._replace(array=np.array(["no number"])), *pieces[3:]]

    split = host_copy.split
    monkeypatch.setattr(host_copy, "split", with_a_bad_piece)
    with pytest.raises(ValueError, match="no number"):
        session.quantize(x, delayed="x")
    assert not session.slots()


def test_the_next_call_takes_the_same_memory(session, x):
    session.quantize(x)
    memory = session.info().memory_bytes
    for _ in range(10):
        session.quantize(x)
    assert session.info().memory_bytes == memory
