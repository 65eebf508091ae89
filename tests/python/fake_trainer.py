"""A trainer with no kernels, for sessions to follow."""

import copy
import threading
import time
from collections import deque

import numpy as np

from fp8d._calls.trainer import StepRecord


class FakeTrainer:
    """Each `record` counts as a cast of `ELEMENTS` elements with one recast."""

    ELEMENTS = 100

    def __init__(self, capacity=1000):
        self._changed = threading.Condition()
        self._records, self._capacity = deque(), capacity
        self._woken, self._casts, self._state = False, 0, None

    def record(self, slot, amax, format="e4m3"):
        with self._changed:
            new = {"format": format, "history": [], "open_amax": 0.0, "previous_amax": 0.0}
            entry = self._state["slots"].setdefault(slot, new)
            entry["open_amax"] = max(entry["open_amax"], float(np.float32(amax)))
            self._casts += 1

    def commit(self, amaxes):
        with self._changed:
            options, slots = self._state["options"], self._state["slots"]
            for name in slots.keys() & amaxes.keys():
                amax = float(np.float32(amaxes[name]))
                slots[name]["open_amax"] = max(slots[name]["open_amax"], amax)
            seen = self.open_amaxes()
            for slot in slots.values():
                history = slot["history"]
                chosen = history if options["algorithm"] == "max" else history[-1:]
                slot["previous_amax"] = max(chosen, default=0.0)
                if slot["open_amax"]:
                    slot["history"] = [*history, slot["open_amax"]][-options["history_len"] :]
                    slot["open_amax"] = 0.0
            casts, self._casts = self._casts, 0
            if len(self._records) == self._capacity:
                casts += self._records.popleft().recasts
            kernels = [("cast", 1e-5, 300, 0)]
            step, elements = self._state["step"], casts * self.ELEMENTS
            self._records.append(StepRecord(step, seen, elements, 0, 0, casts, "cpu", kernels))
            self._state["step"] += 1
            self._changed.notify_all()

    def settle(self):
        assert threading.current_thread().name != "fp8d-steps"
        return self._state["step"]

    def take_steps(self, timeout):
        with self._changed:
            self._changed.wait_for(lambda: self._records or self._woken, timeout)
            taken, self._records, self._woken = list(self._records), deque(), False
            return taken

    def wake(self):
        with self._changed:
            self._woken = True
            self._changed.notify_all()

    def holds(self, slot):
        return slot in self._state["slots"]

    def committed_state(self):
        with self._changed:
            state = copy.deepcopy(self._state)
        for slot in state["slots"].values():
            slot["open_amax"] = 0.0
        return state | {"checksum": None}

    def open_amaxes(self):
        assert threading.current_thread().name != "fp8d-steps"
        slots = self._state["slots"].items()
        return [(name, s["format"], s["open_amax"]) for name, s in slots if s["open_amax"]]

    def load(self, state):
        if any(amax <= 0 for slot in state["slots"].values() for amax in slot["history"]):
            raise ValueError("a history's entries must be above 0")
        with self._changed:
            self._state = copy.deepcopy(dict(state))


def eventually(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


class Run:
    """Seeded amaxes through a session's trainer."""

    FORMATS = (("a/input", "e4m3"), ("a/weight", "e4m3"), ("a/grad_output", "e5m2"))

    def __init__(self, session, capacity=1000):
        self.session, self.steps, self._others = session, 0, set()
        self.trainer = session._follow(lambda: FakeTrainer(capacity))

    def train(self, steps, other_slot=False):
        """With `other_slot`, each step also observes a slot that the trainer does not hold."""
        for step in range(self.steps, self.steps + steps):
            for slot, format in self.FORMATS:
                self.trainer.record(slot, self._amaxes(step)[slot], format)
            if other_slot:
                self._others.add(step)
                self.session.observe({"other": self._amaxes(step)["other"]})
            self.session._end_step()
        self.steps += steps
        return self

    def unbroken(self, client):
        """A session that has had the same amaxes with no trainer."""
        session = client.session(**self.trainer.committed_state()["options"])
        for step in range(self.steps):
            session.step(self._amaxes(step))
        return session

    def assert_server_is_current(self, client):
        """As another holder sees it."""
        assert self.session.info().step == self.steps
        with self.unbroken(client) as unbroken, client.attach(self.session.id) as other:
            assert other.state_dict()["slots"] == unbroken.state_dict()["slots"]
            assert self.session.state_dict()["slots"] == unbroken.state_dict()["slots"]

    def assert_counted(self, server):
        casts = self.steps * len(self.FORMATS)
        assert server.metric("fp8d_recasts_total") == casts

    def _amaxes(self, step):
        slots = [slot for slot, _ in self.FORMATS] + ["other"] * (step in self._others)
        return dict(zip(slots, np.random.default_rng(step).uniform(0.1, 9, 4), strict=False))
