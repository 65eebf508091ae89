"""What the client restores after a cut or a restart, and what it reports as lost."""

import contextlib
import shutil
import sqlite3
import threading
from unittest import mock

import numpy as np
import pytest

import fp8d
import raw
from cluster import meanwhile

RNG = np.random.default_rng(0)
X, W, OTHER_W = (RNG.standard_normal((128, 128), "f") for _ in range(3))
B = RNG.standard_normal(128, "f")


@pytest.fixture
def home(replica):
    return replica()


@pytest.fixture
def held(home):
    with fp8d.connect(home.unix_address) as client, client.session() as session:
        yield session


def test_a_cut_response_is_given_again_and_adds_nothing(cutter):
    with fp8d.connect(cutter.address) as client, client.session() as session:
        layer = session.linear("fc", W, recipe="tensorwise")
        layer.forward(X)
        once = layer.backward(X)
        layer.forward(X)
        cutter.cut_next_response()
        np.testing.assert_array_equal(layer.backward(X, accumulate=True)[0], once[0])
        cutter.cut_next_response()
        np.testing.assert_array_equal(layer.fetch_gradients()[0], once[1])
        assert cutter.cuts == 2


def test_a_response_that_could_not_be_kept_is_reported(cutter, shared_server):
    server = shared_server("cpu", max_kept_bytes=1)
    cutter.upstream = lambda: server.address
    with fp8d.connect(cutter.address) as client, client.session() as session:
        layer = session.linear("fc", W)
        layer.forward(X)
        cutter.cut_next_response()
        with pytest.raises(fp8d.StepLostError, match="max_kept_bytes"):
            layer.backward(X, accumulate=True)
        session.restart_step()
        assert not layer.fetch_gradients()[0].any()


def test_kept_responses_hold_none_of_the_pools(server, session):
    def used():
        return server.metric("fp8d_memory_bytes", state="used")

    layer = session.linear("fc", np.ones((512, 512), "f"))
    before = used()
    layer.fetch_gradients()
    assert raw.eventually(lambda: used() <= before)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", "bf16"])
def test_layers_come_back_with_their_last_weights(home, held, recipe):
    weight = OTHER_W.copy()
    layer = held.linear("fc", W, B, recipe, fast_output=False)
    layer.set_weights(weight)
    held.set_weights({layer: (None, -B)})
    weight[...] = 0
    y, info = layer.forward(X, keep=False), layer.info
    held.linear("closed", W).close()
    home.crash_and_restart()
    np.testing.assert_array_equal(layer.forward(X), y)
    assert held.layers() == {"fc": info}


def test_a_weight_that_was_given_in_fp8_comes_back(home, held):
    layer, q = held.linear("fc", W, B), held.quantize(OTHER_W)
    layer.set_weights(q.data, scale=float(q.scale))
    y = layer.forward(X, record=False)
    home.crash_and_restart()
    np.testing.assert_array_equal(layer.forward(X, record=False), y)


def test_a_layer_without_a_copy_is_lost_until_its_weights_are_set(home, held):
    layer = held.linear("fc", W, B, keep_weights=False)
    y = layer.forward(X, record=False)
    home.crash_and_restart()
    for use in (lambda: layer.forward(X), layer.weights, lambda: layer.set_weights(W)):
        with pytest.raises(fp8d.LostError, match='layer "fc" was lost'):
            use()
    layer.set_weights(W, B)
    np.testing.assert_array_equal(layer.forward(X), y)


def test_weights_whose_call_never_ran_leave_the_old_ones(home, held):
    layer = held.linear("fc", W[:8, :8])
    with home.server.paused():
        with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.1):
            layer.set_weights(OTHER_W[:8, :8])
        home.kill()
    home.start()
    np.testing.assert_array_equal(layer.weights().weight, W[:8, :8])


def test_weights_whose_answer_was_missed_are_not_rolled_back(home, held):
    layer = held.linear("fc", W[:8, :8])
    interrupted = mock.patch.object(
        held._failover.recovery_state, "updated", side_effect=KeyboardInterrupt
    )
    with interrupted, pytest.raises(KeyboardInterrupt):
        layer.set_weights(OTHER_W[:8, :8])
    home.crash_and_restart()
    with pytest.raises(fp8d.LostError, match="no copy of its last weights") as lost:
        layer.weights()
    assert not isinstance(lost.value, fp8d.StepLostError)


def test_a_store_that_has_gone_back_is_named(home, held):
    home.kill()
    backup = shutil.copytree(home.state_dir, home.state_dir.with_name("backup"))
    home.start()
    held.step()
    home.kill()
    shutil.rmtree(home.state_dir)
    backup.rename(home.state_dir)
    home.start()
    with pytest.raises(fp8d.FailedPreconditionError, match=r"reached step 1.*back with step 0"):
        held.step()


def test_lost_passes_and_sums_are_named_until_the_step_restarts(home, held):
    layer = held.linear("fc", W)
    block = held.block(fp8d.RMSNorm(B), held.linear("in block", W))
    layer.forward(X), layer.backward(X, accumulate=True)
    once = layer.fetch_gradients(keep=True)[0]
    layer.forward(X, handle="open"), block.forward(X)
    home.crash_and_restart()
    with pytest.raises(fp8d.StepLostError, match='"fc": the forward pass under the handle "open"'):
        layer.backward(X, handle="open")
    with pytest.raises(fp8d.StepLostError, match="the block: the forward pass"):
        block.backward(X)
    layer.forward(X)
    for use in (layer.fetch_gradients, lambda: layer.backward(X, accumulate=True)) * 2:
        with pytest.raises(fp8d.StepLostError, match='"fc": its accumulated gradients were lost'):
            use()
    held.restart_step()
    assert held.info().handle_count == 0
    layer.forward(X), layer.backward(X, accumulate=True)
    np.testing.assert_array_equal(layer.fetch_gradients()[0], once)


def test_shared_tensors_outlast_their_server(home, held):
    x = held.empty(X.shape)
    x[...] = X
    before = held.quantize(x)
    payload = before.data.tobytes()
    home.crash_and_restart()
    assert held.quantize(x).data.tobytes() == before.data.tobytes() == payload
    assert held.transport().name == "shared_memory"


def test_amaxes_that_a_crash_of_the_machine_took_are_observed_again(home, held):
    held.quantize(X, delayed="x", format="e5m2")
    expected = held.slots()
    home.kill()
    with contextlib.closing(sqlite3.connect(home.state_dir / "sessions.db")) as store, store:
        assert store.execute("DELETE FROM changes").rowcount == 1
    home.start()
    assert held.slots() == expected


def test_calls_without_a_session_wait_for_the_restart(home):
    with fp8d.connect(home.unix_address) as client:
        before = client.quantize(X).data.tobytes()
        home.kill()
        with meanwhile(home.start):
            assert client.quantize(X).data.tobytes() == before


def test_threads_recover_together(home, held):
    layers = [held.linear(str(i), W * i, recipe="rowwise") for i in range(1, 5)]
    expected = [layer.forward(X, record=False).copy() for layer in layers]
    restarted = threading.Event()

    def use(layer, y):
        for last in iter(restarted.is_set, None):
            np.testing.assert_array_equal(layer.forward(X, record=False), y)
            if last:
                return

    with contextlib.ExitStack() as stack:
        for pair in zip(layers, expected, strict=True):
            stack.enter_context(meanwhile(lambda pair=pair: use(*pair)))
        stack.callback(restarted.set)
        home.crash_and_restart()


def test_a_session_that_was_not_stored_is_reported_gone(replica):
    home = replica(stored=False)
    with fp8d.connect(home.address) as client, client.session() as session:
        home.crash_and_restart()
        for _ in range(2):
            with pytest.raises(fp8d.NotFoundError, match=r"is gone.*no --state_dir"):
                session.step()
        session.load_state_dict(client.session().state_dict())
        assert session.step() == 1


def test_the_wait_ends_at_reconnect_or_the_deadline(home):
    with fp8d.connect(home.address, reconnect=0.3) as client, client.session() as session:
        home.kill()
        with pytest.raises(fp8d.UnavailableError, match=r"after waiting 0\.3 s"):
            session.step()
        with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.05):
            session.step()


def test_a_wait_can_be_cancelled_and_closing_does_not_wait(home, held):
    home.kill()
    waiting = held.submit(held.step)
    assert waiting.cancel()
    assert held.submit(held.close).result(60) is None


@pytest.mark.parametrize("reconnect", [-1, float("nan"), True, None])
def test_a_bad_reconnect(server, reconnect):
    with pytest.raises(fp8d.InvalidArgumentError, match="reconnect must be 0 seconds or more"):
        fp8d.connect(server.address, reconnect=reconnect)
