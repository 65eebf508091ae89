"""A session that follows a trainer, while the server is slow, away or behind."""

import contextlib
import shutil
import time
import warnings

import numpy as np
import pytest

import cluster
import fp8d
from fake_trainer import Run, eventually


@pytest.fixture
def said():
    """Returns the session's warnings so far, from any thread."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is fp8d.SessionWarning]


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("missed", [3, 600])
def test_a_crashed_server_is_caught_up(replica, said, stored, missed):
    server = replica(stored=stored)
    with fp8d.connect(server.address) as client, client.session(history_len=700) as session:
        run = Run(session).train(4, other_slot=True)
        layer = session.linear("fc", np.eye(4, dtype="f"), recipe="bf16")
        for outages in 1, 2:
            session.info()
            server.kill()
            with within(3):
                run.train(missed)
                assert (session.step_number, session.open_amaxes) == (run.steps, {})
                state = session.state_dict()
            eventually(lambda: len(said()) == outages)  # noqa: B023
            server.start()
            run.assert_server_is_current(server.server.client)
            assert state == session.state_dict()
            assert len(said()) == outages
        if not stored:
            # Nothing is left to say whether another holder had set newer weights.
            with pytest.raises(fp8d.LostError, match="set them again"):
                layer.weights()
            layer.set_weights(np.eye(4, dtype="f"))
        assert layer.forward(np.ones((1, 4), "f")).sum() == 4


def test_steps_that_pile_up_during_a_retry_belong_to_the_same_outage(replica, said):
    server = replica()
    with fp8d.connect(server.address) as client, client.session() as session:
        server.kill()
        run = Run(session).train(1)
        eventually(said)
        run.train(300)
        server.start()
        assert session.info().step == 301
        assert len(said()) == 1


def test_catching_up_needs_no_call_of_the_users(replica, said):
    server = replica(stored=False)
    with fp8d.connect(server.address, reconnect=0) as client, client.session() as session:
        server.kill()
        run = Run(session).train(5)
        with pytest.raises(fp8d.UnavailableError):
            session.slots()
        server.start()
        eventually(lambda: [info.step for info in server.server.client.sessions()] == [5])
        assert server.session_ids() == [session.id]
        run.assert_server_is_current(server.server.client)
        run.assert_counted(server.server)
        assert len(said()) == 1


@pytest.mark.parametrize("capacity", [1000, 4])
def test_a_paused_server_stalls_nothing(start_server, said, capacity):
    server = start_server()
    with server.client.session(history_len=64) as session:
        run = Run(session, capacity).train(3, other_slot=True)
        session.info()
        with server.paused():
            with within(2):
                for _ in range(20):
                    run.train(1)
                    assert session.step_number == session.state_dict()["step"] == run.steps
            eventually(said)
            with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.2):
                session.slots()
        run.assert_server_is_current(server.client)
        run.assert_counted(server)
        assert len(said()) == 1


def test_a_slow_server_is_caught_up_by_imports(start_server, said):
    server = start_server()
    with (
        contextlib.closing(cluster.Cutter(lambda: server.address)) as relay,
        fp8d.connect(relay.address) as client,
        client.session() as session,
    ):
        relay.should_cut = lambda *_: time.sleep(0.03)
        run = Run(session)
        with within(8):
            for _ in range(400):
                assert run.train(1).steps == session.step_number
                time.sleep(0.005)
        with within(10):
            session.info()
        run.assert_server_is_current(server.client)
        run.assert_counted(server)
        assert len(said()) == 1


def test_an_expired_session_comes_back(start_server, said):
    server = start_server(keep_expired="0")
    with server.client.session(lease=1, keep_alive=False) as session:
        run = Run(session).train(3, other_slot=True)
        eventually(lambda: not server.client.sessions())
        run.train(2).assert_server_is_current(server.client)
        [warning] = said()
        assert "expired" in warning
        assert session.id not in warning


def test_an_older_store_is_replaced_and_its_other_slots_kept(replica, said, tmp_path):
    server = replica()
    # An outage has one warning. During a slow restart, a lease's renewal would give it first.
    with fp8d.connect(server.address) as client, client.session(keep_alive=False) as session:
        with client.attach(session.id) as other:
            other.observe({"theirs": 4.0})
        run = Run(session).train(3, other_slot=True)
        session.info()
        server.kill()
        shutil.copytree(server.state_dir, tmp_path / "backup")
        server.start()
        run.train(3, other_slot=True)
        slots = session.slots()
        server.kill()
        shutil.rmtree(server.state_dir)
        shutil.copytree(tmp_path / "backup", server.state_dir)
        server.start()
        assert session.slots() == slots
        assert (slots["theirs"].history, len(slots["other"].history)) == ([4], 6)
        assert "lost" in said()[-1]


@pytest.mark.parametrize("crash", [False, True])
def test_the_session_goes_to_another_replica(replica, said, crash):
    servers = [replica(stored=False), replica(stored=False)]
    address = ",".join(server.address for server in servers)
    with fp8d.connect(address) as client, client.session(history_len=64) as session:
        old, new = sorted(servers, key=lambda server: server.address != session.address)
        run = Run(session).train(3, other_slot=True)
        with cluster.meanwhile(old.kill if crash else old.drain):
            for _ in range(20):
                run.train(1)
                time.sleep(0.02)
        run.assert_server_is_current(new.server.client)
        assert len(said()) == crash


def test_a_deleted_session_stays_deleted(replica, said):
    server = replica(stored=False)
    with fp8d.connect(server.address) as client, client.session() as session:
        run = Run(session).train(2)
        session.info()
        client.attach(session.id).delete()
        run.train(2)
        with pytest.raises(fp8d.NotFoundError):
            session.slots()
        server.crash_and_restart()
        run.train(2)
        with pytest.raises(fp8d.NotFoundError):
            session.info()
        assert (session.step_number, server.session_ids()) == (6, [])
        [warning] = said()
        assert "deleted" in warning
        session.load_state_dict(session.state_dict())
        run.train(2).assert_server_is_current(server.server.client)


@pytest.mark.parametrize("paused", [False, True])
def test_closing_waits_briefly_and_training_goes_on(replica, said, paused):
    server = replica(stored=False)
    with fp8d.connect(server.address) as client:
        run = Run(session := client.session()).train(2)
        session.info()
        with server.server.paused() if paused else contextlib.nullcontext(server.kill()):
            run.train(2)
            with within(6):
                session.close()
        server.crash_and_restart()
        run.train(2)
        time.sleep(1.5)
        assert (session.state_dict()["step"], server.session_ids()) == (6, [])


def test_closing_stops_waiting_at_a_fault_that_shows_late(replica, said, monkeypatch):
    monkeypatch.setattr("fp8d._calls.step_sender._FIRST_ATTEMPT_SECONDS", 3.0)
    server = replica(stored=False)
    with fp8d.connect(server.address) as client:
        run = Run(session := client.session()).train(2)
        session.info()
        with server.server.paused():
            run.train(2)
            time.sleep(0.5)  # The call is now under way, and outlasts the first wait of `close`.
            with within(6):
                session.close()


def test_a_state_loads_while_the_server_is_away(replica, said):
    server = replica(stored=False)
    with fp8d.connect(server.address) as client, client.session() as session:
        run = Run(session).train(3)
        saved = session.state_dict()
        run.train(3)
        server.kill()
        bad = {"x": {"format": "e4m3", "history": [-1], "open_amax": 0, "previous_amax": 0}}
        with pytest.raises(ValueError, match="above 0"):
            session.load_state_dict(saved | {"slots": bad, "checksum": None})
        assert run.train(1).steps == session.step_number
        with within(8):
            session.load_state_dict(saved)
        run.steps = 3
        run.train(2)
        server.start()
        run.assert_server_is_current(server.server.client)


def test_steps_that_another_holder_committed_are_skipped(client, session, said):
    run = Run(session).train(2)
    session.info()
    with client.attach(session.id) as other:
        assert (other.step(), other.step()) == (3, 4)
        run.train(4)
        assert session.info().step == session.step_number == 6
        assert len(session.slot("a/input").history) == 4
        [warning] = said()
        assert "another holder" in warning
        other.refresh()
        other.step({"a/input": 99})
    assert session.refresh() == session.step_number == 7
    assert run.trainer.committed_state()["slots"]["a/input"]["history"][-1] == 99
    assert session.step() == session.info().step == 8


def test_a_refusal_is_raised_by_reads_and_not_by_training(start_server, said):
    with start_server(max_slots=2).client.session() as session:
        Run(session).train(2)
        with within(5), pytest.raises(fp8d.ResourceExhaustedError, match="max_slots"):
            session.slots()
        assert session.state_dict()["step"] == 2
        assert len(said()) == 1


@pytest.mark.filterwarnings("error::fp8d.SessionWarning")
def test_warnings_as_errors_are_logged(replica, caplog):
    server = replica(stored=False)
    with fp8d.connect(server.address) as client, client.session() as session:
        server.kill()
        run = Run(session).train(2)
        eventually(lambda: "Training goes on" in caplog.text)
        server.start()
        run.assert_server_is_current(server.server.client)
