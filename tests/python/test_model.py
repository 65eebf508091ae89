"""Holders in both clients do random things to one session, while its servers fail at random.

Every answer must be that of a plain model in memory, or an error that names what was lost.
"""

import collections
import contextlib
import itertools
import os
import random
import time

import pytest

from cluster import Cutter, meanwhile
from holders import WIDTH, RefusedError

# In each of the four cases. The full check is FP8D_MODEL_FAULTS=500, with --timeout=0.
FAULTS = int(os.environ.get("FP8D_MODEL_FAULTS", "7"))
SEED = int(os.environ.get("FP8D_MODEL_SEED", "0"))
LEASE = 0.5
VERBS = {"set": 4, "get": 5, "accumulate": 4, "fetch": 2, "delete": 0.3, "cast": 3, "step": 1}


def apply(layer, verb, first, second):
    """Returns the layer's next state and the answer. A state is (weight, bias, sum), or None."""
    if verb == "make":
        return (layer, "ALREADY_EXISTS") if layer else ((first, second, 0), ())
    if layer is None:
        return None, "NOT_FOUND"
    weight, bias, total = layer
    return {
        "set": ((first or weight, second or bias, total), ()),
        "get": (layer, (weight, bias)),
        "accumulate": ((weight, bias, total + first), (WIDTH * weight + bias,)),
        "fetch": ((weight, bias, 0), (total, total)),
        "delete": (None, ()),
    }[verb]


class Model:
    """A call that reports a loss may have run, so a layer has a set of possible states."""

    def __init__(self, holders, rng):
        self.holders, self.rng = holders, rng
        self.layers = {name: {None} for name in "ab"}
        self.histories, self.amaxes, self.step = collections.defaultdict(list), {}, 0
        self.answers = collections.Counter()
        self.log = collections.deque(maxlen=60)

    def act(self):
        rng = self.rng
        index, name = rng.randrange(len(self.holders)), rng.choice("ab")
        [verb] = rng.choices(list(VERBS), list(VERBS.values()))
        if verb == "cast":
            self._cast(index, name, 7 * 2.0 ** rng.randint(-6, 6))
        elif verb == "step":
            self._step(index)
        else:
            if self.layers[name] == {None} and rng.random() < 0.5:
                verb = "make"
            # Small integers, for which BF16 products are exact.
            values = [rng.randint(1, 120), rng.randint(1, 120)]
            if verb == "set" and rng.random() < 0.5:
                values[rng.randrange(2)] = 0
            self._use_layer(index, verb, name, *values)

    def _ask(self, index, *command):
        try:
            answer = detail = self.holders[index].do(*command)
        except RefusedError as error:
            answer, detail = error.code, str(error)
        self.log.append(f"holder {index}: {command} -> {detail}")
        self.answers[answer if isinstance(answer, str) else "ok"] += 1
        return answer

    def _cast(self, index, slot, amax):
        scale = 448 / max(self.histories[slot], default=amax)
        assert self._ask(index, "cast", slot, amax) == (scale,)
        self.amaxes[slot] = max(amax, self.amaxes.get(slot, 0))

    def _step(self, index):
        self.step += 1
        assert self._ask(index, "step") == (self.step,)
        for slot, amax in self.amaxes.items():
            self.histories[slot] = [*self.histories[slot], amax][-16:]
        self.amaxes.clear()
        for other in range(len(self.holders)):
            assert self._ask(other, "refresh") == (self.step,)
        slots = self.holders[-1].session.slots()
        assert {name: slot.history for name, slot in slots.items()} == self.histories

    def _use_layer(self, index, verb, name, first, second):
        before = self.layers[name]
        outcomes = {apply(layer, verb, first, second) for layer in before}
        answer = self._ask(index, verb, name, first, second)
        if answer in ("DATA_LOSS", "STEP_LOST"):
            self.layers[name] = before | {layer for layer, _ in outcomes}
        elif verb == "delete":
            # Python's close() does not say whether there was a layer, and a retry finds none.
            assert answer in ((), "NOT_FOUND")
            self.layers[name] = {None}
        else:
            self.layers[name] = {layer for layer, right in outcomes if right == answer}
            assert self.layers[name], f"the model allows {outcomes}"
        if answer == "STEP_LOST":
            self._restart_step()

    def _restart_step(self):
        for index in range(len(self.holders)):
            assert self._ask(index, "restart") == ()
        for name, layers in self.layers.items():
            self.layers[name] = {layer and (*layer[:2], 0) for layer in layers}


class Faults:
    KINDS = ("kill", "cut", "pause", "move", "kill_in_mid_move", "outlast_the_lease", "kill_both")

    def __init__(self, servers, cutters, watcher, rng):
        self._servers, self._cutters, self._watcher, self._rng = servers, cutters, watcher, rng

    def _home(self):
        """The server that had the session last, and then the other."""
        at = [cutter.address for cutter in self._cutters].index(self._watcher.address)
        return self._servers[at], self._servers[1 - at]

    def kill(self):
        self._home()[0].crash_and_restart()

    def kill_both(self):
        for server in self._servers:
            server.kill()
        for server in self._rng.sample(self._servers, 2):
            server.start()

    def cut(self):
        goal = sum(cutter.cuts for cutter in self._cutters) + 1
        for cutter in self._cutters:
            cutter.should_cut = lambda *_: self._rng.random() < 0.1
        while sum(cutter.cuts for cutter in self._cutters) < goal:
            time.sleep(0.001)
        for cutter in self._cutters:
            cutter.should_cut = lambda *_: False

    def pause(self, seconds=0.05):
        with self._home()[0].server.paused():
            time.sleep(seconds)

    def outlast_the_lease(self):
        self.pause(1.2 * LEASE)

    def move(self):
        self._home()[0].drain_and_restart()

    def kill_in_mid_move(self):
        """The old server comes back first, so that a stale copy may be the only one in reach."""
        old, new = self._home()
        old.server.process.terminate()
        time.sleep(self._rng.uniform(0, 0.15))
        for server in self._rng.sample([old, new], 2):
            server.kill()
        old.start()
        time.sleep(0.2)
        new.start()


@pytest.mark.parametrize("run", range(2))
@pytest.mark.parametrize("opener", ["python", "cpp"])
def test_every_answer_is_the_models_or_a_named_loss(replica, holder, monkeypatch, opener, run):
    monkeypatch.setattr("fp8d._recovery.recovery_state._OTHER_HOLDER_SECONDS", 0.02)
    seed = f"{SEED} {opener} {run}"
    servers = [replica(shutdown_grace="200ms") for _ in range(2)]
    with contextlib.ExitStack() as stack:
        cutters = [Cutter(lambda server=server: server.address) for server in servers]
        for cutter in cutters:
            stack.callback(cutter.close)
        addresses = ",".join(cutter.address for cutter in cutters)
        holders = [holder(language, addresses) for language in (opener, "cpp", "python")]
        session_id = holders[0].open(LEASE)
        for other in holders[1:]:
            other.attach(session_id)
        model, rng = Model(holders, random.Random(seed)), random.Random(f"{seed} faults")
        faults, acts = Faults(servers, cutters, holders[-1].session, rng), 0

        def cause():
            rounds = (rng.sample(Faults.KINDS, len(Faults.KINDS)) for _ in itertools.count())
            for kind in itertools.islice(itertools.chain.from_iterable(rounds), FAULTS):
                goal = acts + rng.randint(1, 40)
                while 0 <= acts < goal:
                    time.sleep(0.001)
                if acts < 0:
                    return
                model.log.append(f"begins: {kind}")
                getattr(faults, kind)()
                model.log.append(f"ends: {kind}")

        with meanwhile(cause) as running:
            try:
                while running():
                    model.act()
                    acts += 1
                for _ in range(40):
                    model.act()
            finally:
                acts = -1
                print(f"seed {seed!r}: {dict(model.answers)}", *model.log.copy(), sep="\n")
    assert model.answers["ok"] > 0.6 * model.answers.total(), "errors alone would prove nothing"
