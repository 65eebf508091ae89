"""Training goes on after Ctrl-C at each point of fp8d's part of a step."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from fp8d.torch import convert, tie
from interrupting import MARKS, interrupted, on_another_thread
from torch_testing import assert_same, needs_engine, random

pytestmark = MARKS
OURS = "/fp8d/"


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
        return self.model(size * random(8, 32)).detach()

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
