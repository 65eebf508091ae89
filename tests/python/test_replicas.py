"""Several servers: where a session opens, how a server drains, and how holders follow a move."""

import itertools
import shutil
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fp8d
import raw
from cluster import meanwhile
from fp8d.v1 import session_pb2

X = np.random.default_rng(0).standard_normal((32, 32), "f")


@pytest.fixture(autouse=True)
def first_of_equals(monkeypatch):
    monkeypatch.setattr("fp8d._recovery.servers._tie_break", lambda: 0)


def connect(*servers, **options):
    return fp8d.connect(", ".join(server.address for server in servers), **options)


def begin_drain(replica):
    replica.server.process.terminate()
    assert raw.eventually(lambda: replica.server.client.info().draining)


def test_a_name_stands_for_all_of_its_addresses_as_they_change(replica, monkeypatch):
    first, second, later = (replica(stored=False) for _ in range(3))
    members = [first, second]

    def look_up(host, port, **_):
        assert host == "fp8d.test"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (m.host, port)) for m in members]

    monkeypatch.setattr("fp8d._transport.addresses.socket.getaddrinfo", look_up)
    monkeypatch.setenv("no_proxy", "*")
    with fp8d.connect(f"fp8d.test:{first.address.partition(':')[2]}") as client:
        sessions = [client.session() for _ in range(4)]
        assert [len(member.session_ids()) for member in members] == [2, 2]
        members.append(later)
        sessions.append(client.session())
        assert sessions[-1].address == later.address
        assert {s.id for s in client.sessions()} == {s.id for s in sessions}
        assert all(client.attach(s.id).address == s.address for s in sessions)
        with pytest.raises(fp8d.NotFoundError):
            client.attach("0" * 32)


def test_clients_spread_over_servers_of_equal_load(replica, monkeypatch):
    monkeypatch.undo()
    servers, chosen = (replica(stored=False), replica(stored=False)), set()
    for _ in range(40):
        with connect(*servers) as client:
            chosen.add(client.address)
    assert len(chosen) == 2


def test_a_server_that_is_down_is_passed_over(replica):
    down, up = replica(), replica()
    with connect(down, up) as client:
        assert client.address == down.address
        down.kill()
        assert client.quantize(X).amax == abs(X).max()
        assert client.address == client.session().address == up.address
    connect(down, up).close()


def test_an_idle_session_moves_and_its_other_holders_follow(replica):
    old, new = replica(stored=False), replica(stored=False)
    with connect(old, new) as client, client.session(label="run", lease=77) as session:
        y = session.linear("fc", X).forward(X, keep=False)
        follower = client.attach(session.id)
        theirs, state = follower.layer("fc"), session.state_dict()
        old.drain()
        assert new.session_ids() == [session.id]
        np.testing.assert_array_equal(theirs.forward(X, keep=False), y)
        assert follower.state_dict() == state
        assert (session.info().label, session.info().lease_seconds) == ("run", 77)
        assert session.address == follower.address == new.address
    assert new.session_ids() == []


def test_a_move_does_not_undo_another_holders_weights(replica):
    old, new = replica(), replica()
    with connect(old, new) as client, client.session() as session:
        ours, theirs = session.linear("fc", X), client.attach(session.id).layer("fc")
        theirs.set_weights(2 * X)
        old.drain()
        np.testing.assert_array_equal(theirs.weights().weight, 2 * X)
        np.testing.assert_array_equal(ours.weights().weight, 2 * X)


def test_a_session_that_no_server_takes_can_still_be_saved(replica):
    old, new = replica(), replica(max_history_len=16)
    with connect(old, new, reconnect=2) as client, client.session(history_len=17) as session:
        session.step({"x": 3})
        state = session.state_dict()
        old.drain()
        with pytest.raises(fp8d.UnavailableError):
            session.step()
        assert session.state_dict() == state


def test_a_pass_that_outlasts_a_step_does_not_hold_up_a_drain(replica):
    home = replica(shutdown_grace="200s")
    with connect(home) as client, client.session() as session:
        session.linear("fc", X).forward(X)
        begin_drain(home)
        session.step()
        assert home.server.process.wait(60) == 0


def test_a_drain_lets_open_passes_finish_and_takes_no_new_work(replica):
    home = replica(shutdown_grace="100s")
    stub, health = home.server.stub, health_pb2_grpc.HealthStub(home.server.channel)
    with connect(home) as client, client.session() as session:
        layer = session.linear("fc", X)
        layer.forward(X)
        begin_drain(home)
        status = health.Check(health_pb2.HealthCheckRequest()).status
        assert status == health_pb2.HealthCheckResponse.NOT_SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            stub.CreateSession(session_pb2.CreateSessionRequest())
        assert ("fp8d-reason", "DRAINING") in refusal.value.trailing_metadata()
        layer.backward(X, accumulate=True)
        assert not session.info().paused
        assert layer.fetch_gradients()[0].any()
        assert home.server.process.wait(60) == 0
        home.start()
        assert session.step() == 1


def test_a_drain_ends_on_time_whatever_is_open(replica):
    home = replica(shutdown_grace="400ms")
    with connect(home) as client, client.session() as session:
        layer = session.linear("fc", X)
        layer.forward(X)
        home.drain_and_restart()
        with pytest.raises(fp8d.LostError):
            layer.backward(X)


def test_a_session_is_carried_across_the_restart_of_a_server_without_a_store(replica):
    home, absent = replica(stored=False), replica()
    absent.kill()
    with connect(home, absent) as client, client.session() as session:
        session.quantize(X, delayed="x")
        state = session.state_dict()
        home.drain()
        with meanwhile(home.start):
            assert session.state_dict() == state


def test_an_idle_session_outlasts_the_drain_of_a_lone_server_without_a_store(replica):
    home = replica(stored=False)
    with connect(home) as client, client.session() as session:
        layer = session.linear("fc", X)
        session.step({"x": 7})
        home.drain_and_restart()
        assert raw.eventually(lambda: home.session_ids() == [session.id])
        assert session.slot("x").history == [7]
        np.testing.assert_array_equal(layer.weights().weight, X)


@pytest.mark.parametrize("keep", ["session = ", ""], ids=["open", "dropped"])
def test_a_drain_does_not_wait_for_a_script_that_left_its_session_open(replica, keep):
    home = replica(stored=False, shutdown_grace="200s")
    script = (
        f"import fp8d, time; c = fp8d.connect({home.address!r}); {keep}c.session(); time.sleep(0.5)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(home.session_ids()) == 1
    home.drain()


def test_a_copy_that_a_crash_left_behind_is_passed_over(replica):
    home, other = replica(), replica()
    with connect(home, other) as client, client.session() as session:
        export = home.server.stub.ExportSession(
            session_pb2.ExportSessionRequest(session_id=session.id)
        )
        copy = session_pb2.ImportSessionRequest(session_id=session.id, state=export.state)
        other.server.stub.ImportSession(copy)
        session.step({"x": 2})
        home.kill()
        with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.5):
            session.slots()
        home.start()
        assert (session.slot("x").history, session.address) == ([2], home.address)
        assert raw.eventually(lambda: other.session_ids() == [])


def test_a_copy_at_the_same_step_is_told_by_its_generation(replica):
    old, new = replica(), replica()
    with connect(old, new) as client, client.session() as session:
        old.kill()
        backup = shutil.copytree(old.state_dir, old.state_dir.with_name("backup"))
        old.start()
        session.observe({"x": 2})
        old.drain()
        shutil.rmtree(old.state_dir)
        backup.rename(old.state_dir)
        old.start()
        new.crash_and_restart()
        assert old.session_ids() == new.session_ids() == [session.id]
        # The first client's channel to `new` may be waiting to reconnect, and so out of reach.
        with connect(old, new) as other:
            assert other.attach(session.id).address == new.address
        assert session.slot("x").open_amax == 2


def test_a_stored_session_waits_rather_than_crowd_another_server(replica):
    home, other = (replica(max_device_bytes="64MiB") for _ in range(2))
    weight = np.ones((2048, 3072), "f")
    with connect(home, other) as client, client.session() as ours, client.session() as theirs:
        layer, _ = ours.linear("fc", weight), theirs.linear("fc", weight)
        home.drain_and_restart()
        np.testing.assert_array_equal(layer.weights().weight, weight)
        assert (ours.address, theirs.address) == (home.address, other.address)


def test_a_load_balancer_is_named(cutter, server, replica):
    behind = itertools.chain([server.address], itertools.repeat(replica().address))
    cutter.upstream = lambda: next(behind)
    with fp8d.connect(cutter.address) as client, client.session() as session:
        with pytest.raises(fp8d.FailedPreconditionError, match="load balancer"):
            session.quantize(np.ones(2 << 20, "f"))
        assert session.step() == 1


@pytest.mark.parametrize("address", ["", "127.0.0.1:1,", "127.0.0.1:1,,127.0.0.1:2"])
def test_an_empty_address(address):
    with pytest.raises(fp8d.InvalidArgumentError, match="empty address"):
        fp8d.connect(address)
