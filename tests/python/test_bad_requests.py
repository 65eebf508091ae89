"""Malformed requests get the right status, name their cause and change nothing."""

import math

import numpy as np
import pytest

import raw
from fp8d.v1 import layer_pb2, quantize_pb2, session_pb2, tensor_pb2
from raw import BF16, E4M3, E8M0, FP32, ones, refused

ROW, MX = quantize_pb2.GRANULARITY_ROW, quantize_pb2.GRANULARITY_MX
RMS = quantize_pb2.NORM_KIND_RMS


def shaped(shape, size, dtype=FP32, **fields):
    return {"input": {"dtype": dtype, "shape": shape, "data": bytes(size), **fields}}


# Each changes a good item; the words must be in the message.
BAD_ITEMS = {
    "too few bytes": (shaped([4, 4], 12, BF16), "12", "32"),
    "too many bytes": (shaped([4, 4], 65), "65", "64"),
    "no bytes": ({"input": {"dtype": FP32, "shape": [4]}}, "16"),
    "too few floats": ({"input": {"dtype": FP32, "shape": [3], "floats": {"values": [1]}}}, "3"),
    "no input": ({"input": None},),
    "negative dimension": (shaped([-2, -2], 16), "-2"),
    "count wraps to 0": (shaped([2**32, 2**32], 0), "4294967296"),
    "size wraps to 4": (shaped([2**62 + 1], 4), str(2**62 + 1)),
    "rows overflow in an empty tensor": (shaped([2**40, 2**40, 0], 0), str(2**40)),
    "negative stride": (shaped([2, 2], 16, strides=[-2, 1]), "stride"),
    "too few strides": (shaped([2, 2], 16, strides=[1]), "stride"),
    "no unit stride": (shaped([2, 2], 28, strides=[4, 2]), "stride"),
    "overflowing stride": (shaped([5, 2], 8, strides=[2**62, 1]),),
    "unknown type": (shaped([4], 16, dtype=77), "77"),
    "no type": (shaped([4], 16, dtype=0), "type"),
    "FP8 input": (shaped([4], 4, E4M3), "e4m3"),
    "unknown format": ({"format": 77}, "format", "77"),
    "unknown granularity": ({"granularity": 77}, "granularity", "77"),
    "unknown layout": ({"layout": 77}, "layout", "77"),
    "delayed rows": ({"delayed": {"slot": "s"}, "granularity": ROW}, "delayed", "row"),
    "unnamed slot": ({"delayed": {"slot": ""}}, "slot"),
    "slot of another format": (
        {"delayed": {"slot": "x"}, "format": tensor_pb2.FORMAT_E5M2},
        "e5m2",
    ),
    "given mx scale": ({"scale": ones(2, 1), "granularity": MX}, "mx"),
    "too few scales": ({"scale": ones(1), "granularity": ROW}, "scale"),
    "zero scale": ({"scale": raw.tensor([0])}, "scale"),
    "NaN scale": ({"scale": raw.tensor([math.nan])}, "scale"),
    "norm of no kind": ({"norm": {}}, "kind"),
    "negative eps": ({"norm": {"kind": RMS, "eps": -1}}, "eps"),
    "short norm weight": ({"norm": {"kind": RMS, "weight": ones(3)}}, "weight"),
    "short norm bias": ({"norm": {"kind": RMS, "bias": ones(3)}}, "bias"),
    "small residual": ({"norm": {"kind": RMS, "residual": ones(1, 4)}}, "residual"),
    "transposed under a norm": (
        {"norm": {"kind": RMS}, **shaped([2, 4], 32, strides=[1, 2])},
        "row",
    ),
    "odd packed SwiGLU": ({"swiglu": {}, "input": ones(2, 3)}, "3"),
    "small up": ({"swiglu": {"up": ones(2, 2)}}, "up"),
}

BAD_PAYLOADS = {
    "FP32 payload": ({"data": ones(2, 4)}, "fp32"),
    "short payload": ({"data": {"dtype": E4M3, "shape": [2, 4], "data": bytes(7)}}, "7", "8"),
    "no scales": ({"scale_inv": None}, "scale"),
    "too few scales": ({"granularity": ROW}, "scale"),
    "FP32 scales for mx": ({"granularity": MX, "scale_inv": ones(2, 1)}, "e8m0"),
    "E8M0 scale for a tensor": ({"scale_inv": {"dtype": E8M0, "data": b"\x7f"}}, "e8m0"),
    "FP8 result": ({"dtype": E4M3}, "e4m3"),
}


@pytest.fixture
def guarded(session):
    """A session with a slot and a layer, which the test must not change."""
    session.observe({"x": 1})
    session.linear("fc", np.ones((3, 4), "float32"))
    before = raw.snapshot(session)
    yield session
    assert raw.snapshot(session) == before


@pytest.mark.parametrize("case", BAD_ITEMS)
def test_a_bad_item_fails_its_whole_batch(stub, guarded, case):
    change, *words = BAD_ITEMS[case]
    items = [raw.delayed("x", [9]), {"name": "culprit", "input": ones(2, 4)} | change]
    with refused("INVALID_ARGUMENT", "culprit", *words):
        raw.quantize(stub, items, session_id=guarded.id)


@pytest.mark.parametrize("case", BAD_PAYLOADS)
def test_bad_dequantization(stub, case):
    change, *words = BAD_PAYLOADS[case]
    payload = {"dtype": E4M3, "shape": [2, 4], "data": bytes(8)}
    item = {"name": "culprit", "data": payload, "scale_inv": ones(1)} | change
    with refused("INVALID_ARGUMENT", "culprit", *words):
        stub.Dequantize(quantize_pb2.DequantizeRequest(items=[item]))


def test_bad_scale_queries(stub):
    with refused("INVALID_ARGUMENT", "format", "77"):
        stub.ComputeScales(quantize_pb2.ComputeScalesRequest(tensors=[ones(2)], format=77))
    with refused("INVALID_ARGUMENT", "7", "8"):
        stub.ComputeScales(quantize_pb2.ComputeScalesRequest(tensors=[shaped([2], 7)["input"]]))


@pytest.mark.parametrize(
    ("observation", "word"),
    [
        ({"slot": "y", "amax": -1}, "amax"),
        ({"slot": "", "amax": 1}, "slot"),
        ({"slot": "y", "format": 77}, "77"),
        ({"slot": "x", "format": tensor_pb2.FORMAT_E5M2}, "e5m2"),
    ],
    ids=str,
)
def test_bad_observations(stub, guarded, observation, word):
    observations = [{"slot": "x", "amax": 9}, observation]
    with refused("INVALID_ARGUMENT", word):
        stub.Observe(session_pb2.ObserveRequest(session_id=guarded.id, observations=observations))


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [
        ({"layer": "other"}, "NOT_FOUND", "other"),
        ({"input": ones(2, 5)}, "INVALID_ARGUMENT", "5"),
        ({"output_dtype": E4M3}, "INVALID_ARGUMENT", "output_dtype"),
        ({"step": 3}, "ABORTED", "3"),
    ],
    ids=["layer", "width", "type", "step"],
)
def test_bad_forward(stub, guarded, change, code, word):
    fields = {"session_id": guarded.id, "layer": "fc", "input": ones(2, 4)} | change
    with refused(code, word):
        stub.Forward(layer_pb2.ForwardRequest(**fields))


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"options": {"history_len": 0}}, "history_len"),
        ({"options": {"margin": -1}}, "margin"),
        ({"options": {"margin": 65}}, "margin"),
        ({"options": {"algorithm": 77}}, "algorithm"),
        ({"options": {"initial_scale": 0}}, "initial_scale"),
        ({"options": {"initial_scale": math.nan}}, "initial_scale"),
        ({"lease_seconds": -1}, "lease"),
        ({"lease_seconds": math.nan}, "lease"),
    ],
    ids=str,
)
def test_bad_session_options(client, stub, fields, word):
    before = client.info().session_count
    with refused("INVALID_ARGUMENT", word):
        stub.CreateSession(session_pb2.CreateSessionRequest(**fields))
    assert client.info().session_count <= before


def test_an_unknown_session_is_never_made_afresh(stub):
    with refused("NOT_FOUND", "session"):
        raw.quantize(stub, [raw.delayed("x", [1])], session_id="no-such-session")
    for method in ("GetSession", "RenewSession", "ExportSession", "DeleteSession", "Step"):
        request = getattr(session_pb2, f"{method}Request")(session_id="no-such-session")
        with refused("NOT_FOUND", "session"):
            getattr(stub, method)(request)


def test_delayed_scaling_without_a_session(stub):
    with refused("INVALID_ARGUMENT", "session"):
        raw.quantize(stub, [raw.delayed("x", [1])])


def test_an_unknown_slot(stub, guarded):
    with refused("NOT_FOUND", "missing"):
        stub.GetSession(session_pb2.GetSessionRequest(session_id=guarded.id, slots=["missing"]))
