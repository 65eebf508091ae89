"""Tensors in server buffers, and strided tensors, through the plain stub."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raw
import reference
from fp8d.v1 import buffer_pb2
from raw import at, create_buffer, in_buffer, read, refused, write

SIZE = 256


@pytest.fixture
def buffer(stub, session):
    return create_buffer(stub, session, SIZE)


def test_a_new_buffer_is_zeroed_even_when_memory_is_reused(stub, session):
    for _ in range(3):
        buffer = create_buffer(stub, session, SIZE)
        assert read(stub, session, at(buffer), SIZE) == bytes(SIZE)
        write(stub, session, at(buffer), b"\xff" * SIZE)
        stub.DeleteBuffer(buffer_pb2.DeleteBufferRequest(session_id=session.id, buffer_id=buffer))
    with refused("NOT_FOUND", "buffer"):
        read(stub, session, at(buffer), 1)
    assert session.info().memory_bytes == 0


@pytest.mark.parametrize("offset", [0, 2, 6, 14])
def test_misaligned_input_and_output(stub, session, offset):
    x = reference.normal((37, 129), "bf16")
    source, result = (create_buffer(stub, session, x.nbytes + 32) for _ in range(2))
    write(stub, session, at(source, offset), x.tobytes())
    item = {
        "input": in_buffer(source, x.shape, offset, raw.BF16),
        "data_to": at(result, offset + 1),
    }
    raw.quantize(stub, [item], session_id=session.id)
    expected = bytes(offset + 1) + reference.quantize(x).data.tobytes() + bytes(16)
    assert read(stub, session, at(result), len(expected)) == expected


@pytest.mark.parametrize("transposed", [False, True])
def test_padded_rows_are_read_in_place(stub, transposed):
    padded = reference.normal((19, 50))
    padded[:, 37:] = 1e9
    view = padded[:, :37].T if transposed else padded[:, :37]
    source = {
        "dtype": raw.FP32,
        "shape": view.shape,
        "strides": [stride // 4 for stride in view.strides],
        "data": padded.tobytes()[: -13 * 4],
    }
    [result] = raw.quantize(stub, [{"input": source}]).tensors
    assert result.data.data == reference.quantize(view).data.tobytes()


def test_floats_written_as_numbers(stub):
    source = {"dtype": raw.FP32, "shape": [2], "floats": {"values": [1, -2]}}
    [result] = raw.quantize(stub, [{"input": source}]).tensors
    assert (result.data.data, result.tensor_scale.scale) == (b"\x76\xfe", 224)


@pytest.mark.parametrize("offset", [SIZE - 4, SIZE + 4, 2**64 - 4])
def test_ranges_past_the_end(stub, session, buffer, offset):
    for call in (
        lambda: write(stub, session, at(buffer, offset), b"\xff" * 8),
        lambda: read(stub, session, at(buffer, offset), 8),
        lambda: raw.quantize(
            stub, [{"input": in_buffer(buffer, [2], offset)}], session_id=session.id
        ),
        lambda: raw.quantize(
            stub, [{"input": raw.ones(8), "data_to": at(buffer, offset)}], session_id=session.id
        ),
    ):
        with refused("INVALID_ARGUMENT", str(SIZE)):
            call()
    assert read(stub, session, at(buffer), SIZE) == bytes(SIZE)


def test_an_offset_inside_an_element(stub, session, buffer):
    with refused("INVALID_ARGUMENT", "offset"):
        raw.quantize(stub, [{"input": in_buffer(buffer, [2], 3)}], session_id=session.id)


def test_overlapping_ranges(stub, session, buffer):
    contents = np.ones(SIZE // 4, np.float32).tobytes()
    write(stub, session, at(buffer), contents)
    source, both = in_buffer(buffer, [4, 4]), "LAYOUT_BOTH"
    for items in (
        [{"input": source, "data_to": at(buffer, 63)}],
        [
            {
                "input": source,
                "layout": both,
                "data_to": at(buffer, 64),
                "transposed_to": at(buffer, 79),
            }
        ],
        [{"input": source}, {"input": raw.ones(4), "data_to": at(buffer, 8)}],
    ):
        with refused("INVALID_ARGUMENT", "overlap"):
            raw.quantize(stub, items, session_id=session.id)
    assert read(stub, session, at(buffer), SIZE) == contents
    raw.quantize(stub, [{"input": source, "data_to": at(buffer, 64)}], session_id=session.id)
    assert read(stub, session, at(buffer, 64), 16) == b"\x7e" * 16


def test_a_buffer_serves_only_its_session(client, stub, session, buffer):
    item = {"input": in_buffer(buffer, [4])}
    with client.session() as other:
        delete = buffer_pb2.DeleteBufferRequest(session_id=other.id, buffer_id=buffer)
        for call in (
            lambda: read(stub, other, at(buffer), 4),
            lambda: write(stub, other, at(buffer), b"\xff"),
            lambda: raw.quantize(stub, [item], session_id=other.id),
            lambda: stub.DeleteBuffer(delete),
        ):
            with refused("NOT_FOUND", "buffer"):
                call()
    with refused("INVALID_ARGUMENT", "session"):
        raw.quantize(stub, [item])
    assert read(stub, session, at(buffer), SIZE) == bytes(SIZE)


def cast_upload(stub, session, buffer, count, offset=0):
    source = in_buffer(buffer, [count], offset)
    source["buffer"]["uploaded"] = True
    return raw.quantize(stub, [{"input": source}], session_id=session.id).tensors[0]


def test_a_missing_chunk_is_named(stub, session, buffer):
    ones = np.ones(16, np.float32).tobytes()
    with refused("FAILED_PRECONDITION", "missing", "256 bytes at offset 0"):
        cast_upload(stub, session, buffer, 64)
    for offset in (128, 0):
        write(stub, session, at(buffer, offset), ones)
    assert cast_upload(stub, session, buffer, 8, 144).data.data == b"\x7e" * 8
    for gap in (64, 192):
        with refused("FAILED_PRECONDITION", f"64 bytes at offset {gap}"):
            cast_upload(stub, session, buffer, 64)
        write(stub, session, at(buffer, gap), ones)
    assert cast_upload(stub, session, buffer, 64).data.data == b"\x7e" * 64


def test_repeated_and_overlapping_chunks(stub, session, buffer):
    expected = np.zeros(64, np.float32)
    for value, (start, end) in enumerate([(0, 20), (0, 20), (40, 64), (10, 50), (15, 16)], 1):
        expected[start:end] = value
        write(stub, session, at(buffer, 4 * start), expected[start:end].tobytes())
    result = cast_upload(stub, session, buffer, 64)
    assert result.data.data == reference.quantize(expected).data.tobytes()


def test_chunks_in_any_order_from_many_threads(stub, session):
    rng = np.random.default_rng(0)
    data, chunk = rng.bytes(1 << 22), 1 << 15
    buffer = create_buffer(stub, session, len(data))
    offsets = rng.permutation(range(0, len(data), chunk)).tolist()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: write(stub, session, at(buffer, i), data[i : i + chunk]), offsets))
        pieces = pool.map(lambda i: read(stub, session, at(buffer, i), chunk), sorted(offsets))
        assert b"".join(pieces) == data
