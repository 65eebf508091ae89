"""Training goes on after Ctrl-C at each point of fp8d's part of a step."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import fp8d
from fp8d.torch import convert, tie
from fp8d.v1 import session_pb2
from interrupting import MARKS, interrupted, on_another_thread
from torch_testing import assert_same, needs_engine, needs_gpu, random

pytestmark = MARKS
OURS = f"{fp8d.__path__[0]}/"


@pytest.fixture(
    params=[
        pytest.param("alone", marks=needs_engine),
        pytest.param("local", marks=needs_engine),
        "server",
    ]
)
def twins(request, shared_server):
    with shared_server("cpu").connect() as client:
        if request.param == "alone":
            yield Training(None, "local"), Training(None, "local")
            return
        with client.session() as first, client.session() as second:
            yield Training(first, request.param), Training(second, request.param)


class Training:
    """Its weights stay, and its inputs grow, so that each step has new scales."""

    def __init__(self, session, where):
        torch.manual_seed(0)
        self.session, self.model = session, nn.Linear(32, 32)
        convert(self.model, session, where=where, filter=lambda *_: True)
        self.tie = tie(self.model, torch.optim.SGD(self.model.parameters(), 0))

    def forward(self, size):
        return self.model(size * random(8, 32).to(self.model.weight.device)).detach()

    def state(self):
        return json.loads(self.tie.state_dict()["session"])

    def assert_resumes_in(self, twin, size):
        twin.tie.load_state_dict(self.tie.state_dict())
        assert_same(self.forward(size), twin.forward(size))


def test_a_step_is_committed_whole_or_not_at_all(twins):
    training, twin = twins
    for point in itertools.count():
        training.forward(size := 1.01**point)
        if not interrupted(training.tie.step, point, OURS):
            break
        # Under its old scale, so that the guard hides no stale one.
        training.assert_resumes_in(twin, 0.9 * size)
        training.tie.step()
    assert point > 10


def test_a_step_whose_answer_is_lost_can_be_repeated(shared_server):
    with shared_server("cpu").connect() as client, client.session() as session:
        training = Training(session, "server")
        training.forward(1)
        with (
            mock.patch.object(session._failover.ledger, "enter", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            training.tie.step()
        assert session.info().step == 1
        training.tie.step()
        training.forward(1)
        assert session.info().step == session.step_number == 1


@pytest.mark.parametrize("caller", ["tie", "session"])
@pytest.mark.parametrize("passes_before", [0, 1])
def test_passes_go_on_whenever_a_given_up_step_is_committed(shared_server, caller, passes_before):
    server = shared_server("cpu")
    with server.connect() as client, client.session() as session:
        training = Training(session, "server")
        training.forward(1)
        with (
            mock.patch.object(session._failover.binding, "call", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            getattr(training, caller).step()
        for _ in range(passes_before):
            training.forward(1)
        server.stub.Step(session_pb2.StepRequest(session_id=session.id, step=0))
        training.forward(1)
        assert session.step_number == 1

        server.stub.Step(session_pb2.StepRequest(session_id=session.id, step=1))
        with pytest.raises(fp8d.StaleStepError):
            training.forward(1)


@needs_engine
def test_an_interrupted_first_pass_can_be_repeated():
    def start(training):
        training.forward(1)
        training.tie.step()
        return training.forward(0.9)

    expected = start(Training(None, "local"))
    for point in itertools.count():
        training = Training(None, "local")
        # In PyTorch's files too, since the pass switches modes through them.
        if not interrupted(partial(training.forward, 1), point):
            break
        assert torch.is_grad_enabled(), f"after point {point}"
        assert_same(start(training), expected)
    assert point > 10


@needs_engine
def test_the_open_amaxes_of_a_checkpoint_are_committed_once():
    def finish(training):
        training.forward(1)
        training.tie.step()
        return training.state()["slots"]

    unbroken = Training(None, "local")
    unbroken.forward(100)
    saved = unbroken.tie.state_dict()
    unbroken.tie.step()
    expected = finish(unbroken)
    for point in itertools.count():
        resumed = Training(None, "local")
        resumed.tie.load_state_dict(saved)
        if not interrupted(resumed.tie.step, point, OURS):
            break
        if resumed.state()["step"] == 0:
            resumed.tie.step()
        assert finish(resumed) == expected, f"after point {point}"
    assert point > 10


@needs_engine
@needs_gpu
def test_the_first_step_after_a_move_to_the_gpu_can_be_repeated():
    def moved():
        training = Training(None, "local")
        training.forward(1)
        training.tie.step()
        training.model.cuda()
        training.forward(2)
        return training

    unbroken = moved()
    unbroken.tie.step()
    slots, output = unbroken.state()["slots"], unbroken.forward(1.9)
    for point in itertools.count():
        training = moved()
        if not interrupted(training.tie.step, point, OURS):
            break
        if training.state()["step"] == 1:
            training.tie.step()
        assert training.state()["slots"] == slots, f"after point {point}"
        assert_same(training.forward(1.9), output)
    assert point > 10


@pytest.mark.parametrize("where", [pytest.param("local", marks=needs_engine), "server"])
@pytest.mark.parametrize("answers", [True, False], ids=["prompt", "stopped"])
def test_a_load_ends_though_its_deadline_passes_after_the_import(start_server, where, answers):
    server = start_server()
    with server.connect() as client, client.session() as session:
        training, old_id, leave = Training(session, where), session.id, session._leave
        training.forward(1)
        training.tie.step()
        saved, expected = training.tie.state_dict(), training.forward(0.9)

        def leave_late():
            time.sleep(max(0, expiry - time.monotonic()))
            if not answers:
                stack.enter_context(server.paused())
            leave()

        with contextlib.ExitStack() as stack, fp8d.deadline(1):
            expiry = time.monotonic() + 1
            stack.enter_context(mock.patch.object(session, "_leave", leave_late))
            training.tie.load_state_dict(saved)
        assert session.id != old_id
        assert session._failover._renewer.is_alive()
        assert_same(training.forward(0.9), expected)
        if answers:
            assert [each.id for each in client.sessions()] == [session.id]


def test_a_state_is_loaded_whole_or_not_at_all(twins):
    training, twin = twins
    for point in itertools.count():
        saved = training.tie.state_dict()
        training.forward(size := 1.01**point)
        training.tie.step()
        if not interrupted(partial(training.tie.load_state_dict, saved), point, OURS):
            break
        training.assert_resumes_in(twin, 0.9 * size)
        training.tie.step()
        if session := training.session:
            assert on_another_thread(session.info, point).step == session.step_number
    assert point > 10


def test_a_pass_after_an_interrupted_upload_has_the_present_weights(shared_server):
    with shared_server("cpu").connect() as client, client.session() as session:
        training = Training(session, "server")
        expected, weight = training.forward(1), training.model.weight.data
        for point in itertools.count():
            weight.neg_()
            was_interrupted = interrupted(partial(training.forward, 1), point, OURS)
            weight.neg_()
            assert_same(training.forward(1), expected)
            if not was_interrupted:
                break
        assert point > 100


def senders():
    return {thread for thread in threading.enumerate() if thread.name == "fp8d-steps"}


@needs_engine
def test_an_interrupted_takeover_of_the_state_leaves_one_sender(shared_server):
    with shared_server("cpu").connect(timeout=10) as client:
        for point in itertools.count():
            with client.session() as session:
                before, model = senders(), nn.Linear(32, 32, device="meta")
                convert(model, session, where="local", filter=lambda *_: True)
                move = partial(model.to_empty, device="cpu")
                if not interrupted(move, point, "threading.py"):
                    break
                move().reset_parameters()
                model(random(8, 32))
                assert session.step() == session.info().step == 1
                assert len(senders() - before) == 1, f"after point {point}"
        assert point > 10


@needs_engine
def test_steps_reach_the_server_after_an_interrupted_refresh(shared_server):
    server = shared_server("cpu")
    with server.connect(timeout=10) as client:
        for point in itertools.count():
            with client.session() as session:
                training = Training(session, "local")
                server.stub.Step(session_pb2.StepRequest(session_id=session.id, step=0))
                if not interrupted(session.refresh, point, f"{OURS}_calls/trainer_link.py"):
                    break
                assert session.refresh() == 1
                training.forward(1)
                training.tie.step()
                assert session.info().step == 2, f"after point {point}"
        assert point > 10


@needs_engine
@pytest.mark.filterwarnings("ignore:.*now run in this process")
@pytest.mark.parametrize("where", ["local", "server"])
def test_a_model_goes_on_alone_after_an_interrupted_close(start_server, where):
    def trained():
        training = Training(client.session(), where)
        training.forward(1)
        training.tie.step()
        return training

    with start_server().connect() as client:
        unbroken = trained()
        unbroken.session.close()
        expected = unbroken.forward(0.9)
        for point in itertools.count():
            training = trained()
            if not interrupted(training.session.close, point, OURS):
                break
            training.session.close()
            assert_same(training.forward(0.9), expected)
        assert point > 10


@needs_engine
@pytest.mark.parametrize("where", ["local", "server"])
def test_a_failed_gpu_does_not_keep_a_session_open(start_server, where):
    with start_server().connect() as client:
        training = Training(client.session(), where)
        training.forward(1)
        with (
            mock.patch("fp8d.torch._local.tables.DeviceTables.wait", side_effect=RuntimeError),
            pytest.raises(RuntimeError),
        ):
            training.session.close()
        assert not client.sessions()


@needs_engine
def test_a_models_session_can_be_closed_at_exit(start_server):
    server = start_server()
    script = (
        "import atexit, sys, torch, fp8d.torch;"
        "session = fp8d.connect(sys.argv[1]).session();"
        "model = fp8d.torch.convert(torch.nn.Linear(32, 32), session, filter=lambda *_: True);"
        "model(torch.ones(8, 32));"
        "atexit.register(session.close)"
    )
    command = [sys.executable, "-c", script, server.address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "Traceback" not in ended.stderr
    assert not server.client.sessions()
