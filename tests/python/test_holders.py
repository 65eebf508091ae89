"""What one holder did and another reads, in both clients, after a restart, a move or a lapse."""

import contextlib
import threading
import time

import numpy as np
import pytest

import fp8d
import raw
from cluster import meanwhile
from fake_trainer import Run
from fp8d.v1 import session_pb2
from holders import RefusedError, filled

LANGUAGES = ["python", "cpp"]


@contextlib.contextmanager
def refused(code):
    with pytest.raises(RefusedError) as refusal:
        yield
    assert refusal.value.code == code, refusal.value


@pytest.fixture(params=LANGUAGES)
def pair(request, replica, holder, monkeypatch):
    """A server, and two holders that know the layer "fc", which the first has made."""
    monkeypatch.setattr("fp8d._recovery.recovery_state._OTHER_HOLDER_SECONDS", 0.02)
    home = replica()
    first, second = (holder(request.param, home.address) for _ in range(2))
    second.attach(first.open())
    first.do("make", "fc", 1, 2)
    assert second.do("get", "fc") == (1, 2)
    return home, first, second


def test_an_idle_holder_restores_a_layer_while_another_waits(replica, holder):
    home = replica()
    first, second = (holder("python", home.address) for _ in range(2))
    second.attach(first.open())
    first.do("make", "fc", 1, 2)
    second.do("get", "fc")
    home.crash_and_restart()
    assert second.do("get", "fc") == (1, 2)


def test_the_maker_does_not_restore_weights_that_another_replaced(pair):
    home, first, second = pair
    second.do("set", "fc", 3, 4)
    home.crash_and_restart()
    with refused("DATA_LOSS"):
        first.do("get", "fc")
    assert second.do("get", "fc") == first.do("get", "fc") == (3, 4)


def test_a_new_bias_is_not_joined_to_an_old_weight(pair):
    home, first, second = pair
    second.do("delete", "fc")
    second.do("make", "fc", 3, 4)
    first.do("set", "fc", 0, 5)
    home.crash_and_restart()
    for holder in first, second:
        with refused("DATA_LOSS"):
            holder.do("get", "fc")


def test_a_deleted_layer_stays_deleted(pair):
    home, first, second = pair
    second.do("delete", "fc")
    home.crash_and_restart()
    for command in [("get", "fc"), ("set", "fc", 3, 4)]:
        with refused("NOT_FOUND"):
            first.do(*command)


def test_lost_sums_are_named_to_every_holder_and_discarded_once(pair):
    home, first, second = pair
    second.do("accumulate", "fc", 5)
    home.crash_and_restart()
    with refused("STEP_LOST"):
        first.do("fetch", "fc")
    first.do("restart")
    first.do("accumulate", "fc", 7)
    with refused("STEP_LOST"):
        second.do("accumulate", "fc", 5)
    second.do("restart")
    second.do("accumulate", "fc", 5)
    assert first.do("fetch", "fc") == (12, 12)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_run_goes_on_after_its_lease_ran_out(replica, holder, language):
    home = replica()
    own = holder(language, home.unix_address)
    session_id = own.open(0.3)
    own.do("make", "fc", 1, 2), own.do("cast", "x", 7), own.do("step")
    get = session_pb2.GetSessionRequest(session_id=session_id)
    for _ in range(2):
        with own.stalled():
            assert raw.eventually(lambda: home.server.stub.GetSession(get).session.expired)
        assert own.do("cast", "x", 1) == (64,)
        assert own.do("get", "fc") == (1, 2)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_copy_from_a_crash_in_mid_move_is_never_used(replica, holder, language):
    old, new = replica(shutdown_grace="100s"), replica()
    session = old.server.stub.CreateSession(session_pb2.CreateSessionRequest()).session
    other = holder(language, f"{old.address},{new.address}")
    other.attach(session.id)
    # The opener's part of a move, up to its deletion of the old copy.
    stub = old.server.stub
    stub.RenewSession(session_pb2.RenewSessionRequest(session_id=session.id, movable=True))
    old.server.process.terminate()
    get = session_pb2.GetSessionRequest(session_id=session.id)
    assert raw.eventually(lambda: stub.GetSession(get).session.paused)
    state = stub.ExportSession(session_pb2.ExportSessionRequest(session_id=session.id)).state
    old.kill()
    moved = session_pb2.ImportSessionRequest(session_id=session.id, state=state, generation=1)
    new.server.stub.ImportSession(moved)
    new.server.client.attach(session.id).step({"x": 7})
    new.kill()
    old.start()
    late = fp8d.connect(f"{old.address},{new.address}", reconnect=0.2)
    with late, pytest.raises(fp8d.UnavailableError):
        late.attach(session.id)
    with meanwhile(lambda: (time.sleep(0.5), new.start())):
        assert other.do("refresh") == (1,)
    assert other.do("cast", "x", 1) == (64,)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_holder_waits_for_the_server_that_its_session_moved_to(replica, holder, language):
    old, new = replica(shutdown_grace="100s"), replica()
    stub = old.server.stub
    moved, staying = (
        stub.CreateSession(session_pb2.CreateSessionRequest()).session.id for _ in range(2)
    )
    other = holder(language, f"{old.address},{new.address}")
    other.attach(moved)
    other.do("make", "fc", 1, 2)
    for session_id in moved, staying:
        stub.RenewSession(session_pb2.RenewSessionRequest(session_id=session_id, movable=True))
    old.server.process.terminate()
    assert raw.eventually(lambda: old.server.client.info().draining)
    state = stub.ExportSession(session_pb2.ExportSessionRequest(session_id=moved)).state
    arrival = session_pb2.ImportSessionRequest(session_id=moved, state=state, generation=1)
    new.server.stub.ImportSession(arrival)
    stub.DeleteSession(session_pb2.DeleteSessionRequest(session_id=moved))
    new.kill()
    with meanwhile(lambda: (time.sleep(0.5), new.start())):
        other.do("delete", "fc")
    assert other.do("step") == (1,)
    found = new.server.stub.GetSession(session_pb2.GetSessionRequest(session_id=moved))
    assert not found.layers
    assert not found.lost_layers


def test_an_opener_whose_import_is_cut_short_does_not_resume_the_old_copy(replica, monkeypatch):
    old, new = replica(shutdown_grace="100s"), replica()
    new.kill()
    with fp8d.connect(f"{old.address},{new.address}") as client, client.session() as session:
        new.start()
        # A channel tries a dead address only once a second.
        assert raw.eventually(lambda: not session._failover.servers.survey().faults)
        settle, crashed = session._failover._settle, threading.Event()

        def crash_and_settle(*arguments):
            if not crashed.is_set():
                new.server.client.attach(session.id).step({"x": 7})
                old.kill(), new.kill(), old.start()
                crashed.set()
                arguments[0].copies.clear()  # Its delete of the old copy came too late.
            settle(*arguments)

        monkeypatch.setattr(session._failover, "_settle", crash_and_settle)
        old.server.process.terminate()
        assert crashed.wait(60)
        with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(3):
            session.refresh()
        new.start()
        assert (session.refresh(), session.slot("x").history) == (1, [7])


def test_the_state_of_a_move_that_nobody_finishes_can_be_saved(replica):
    home = replica()
    opened = home.server.client.session()
    opened.step({"x": 7})
    state = opened.state_dict()
    opened.detach()
    export = session_pb2.ExportSessionRequest(session_id=opened.id, for_move=True)
    home.server.stub.ExportSession(export)
    home.crash_and_restart()
    with fp8d.connect(home.address, reconnect=0.2) as client, client.attach(opened.id) as other:
        assert [info.moving for info in client.sessions()] == [True]
        with pytest.raises(fp8d.UnavailableError, match="move"):
            other.step()
        assert other.state_dict() == state


@pytest.mark.filterwarnings("ignore::fp8d.SessionWarning")
@pytest.mark.parametrize("language", LANGUAGES)
def test_other_holders_follow_a_trainers_import_on_the_same_server(replica, holder, language):
    home = replica()
    with fp8d.connect(home.address) as client, client.session() as session:
        run = Run(session, capacity=4).train(1)
        first, second = (holder(language, home.unix_address) for _ in range(2))
        first.attach(session.id), second.attach(session.id)
        first.do("make", "fc", 1, 2)
        second.do("set", "fc", 3, 4)
        second.do("accumulate", "fc", 5)
        with home.server.paused():
            run.train(600)
        assert session.info().step == 601
        get = session_pb2.GetSessionRequest(session_id=session.id)
        assert home.server.stub.GetSession(get).session.generation == 1
        assert second.do("get", "fc") == first.do("get", "fc") == (3, 4)
        with refused("STEP_LOST"):
            first.do("fetch", "fc")
        assert first.do("refresh") == (601,)


@pytest.mark.filterwarnings("ignore::fp8d.SessionWarning")
def test_a_trainer_deletes_the_copy_that_its_failover_left_behind(replica, monkeypatch):
    monkeypatch.setattr("fp8d._recovery.session_locator._FAILOVER_SECONDS", 0.2)
    servers = [replica(), replica()]
    address = ",".join(server.address for server in servers)
    with fp8d.connect(address) as client, client.session() as session:
        old, new = sorted(servers, key=lambda server: server.address != session.address)
        run = Run(session).train(3)
        session.info()
        old.kill()
        run.train(3).assert_server_is_current(new.server.client)
        old.start()
        assert "restored 1 sessions" in old.server.log()
        assert raw.eventually(lambda: not old.server.client.sessions(include_expired=True), 30)
        assert new.session_ids() == [session.id]


@pytest.mark.parametrize("fault", ["crash_and_restart", "drain_and_restart"])
def test_a_delayed_weight_that_was_set_once_comes_back_with_the_same_bits(replica, client, fault):
    def run(session, fault):
        rng = np.random.default_rng(0)
        layer = session.linear("fc", 3 * rng.standard_normal((32, 32), "f"))
        outputs = []
        for step in range(21):
            if step == 1:
                layer.set_weights(rng.standard_normal((32, 32), "f"))
            if step == 20:
                fault()
            outputs.append(layer.forward(rng.standard_normal((8, 32), "f"), keep=False).tobytes())
            session.step()
        return outputs, session.slots(), session.layers()

    home = replica()
    with fp8d.connect(home.address) as own, own.session() as broken, client.session() as unbroken:
        assert run(broken, getattr(home, fault)) == run(unbroken, lambda: None)


def test_a_refused_batch_of_weights_leaves_the_copies_for_recovery(replica):
    home, one = replica(), filled(1)
    with fp8d.connect(home.address) as client, client.session() as session:
        first, second = (session.linear(name, one) for name in "ab")
        with pytest.raises(fp8d.InvalidArgumentError):
            session.set_weights({first: (2 * one, None), second: (one[:3], None)})
        home.crash_and_restart()
        assert np.array_equal(first.weights().weight, one)
