"""Tells the user, once, that a server is not keeping up with a trainer."""

from __future__ import annotations

import logging
import threading
import time
import warnings

from fp8d._errors import Error, SessionWarning

_LOGGER = logging.getLogger("fp8d")
_GOES_ON = "Training goes on, since the trainer has the scaling state"


class OutageLog:
    """Thread-safe. An outage lasts from a fault until the server has every step again.

    Attributes:
        fault: Why the last attempt failed; None if it succeeded.
        faults: The count of failed attempts.
    """

    def __init__(self, session_id: str, label: str) -> None:
        self._id = session_id
        self._name = f'the session "{label}"' if label else "the session"
        self.fault: Error | None = None
        self.faults = 0
        self._since = 0.0
        self._outages = 0
        self._lock = threading.Lock()
        self._said: set[str] = set()

    def seconds(self) -> float:
        """How long every attempt has failed."""
        return time.monotonic() - self._since if self.fault else 0.0

    def failed(self, fault: Error) -> None:
        if self.fault is None:
            self._since = time.monotonic()
        self.fault = fault
        self.faults += 1
        self._outage(f"{self._name} cannot be updated: {fault}")

    def lost(self, cause: str) -> None:
        # What follows a semicolon is advice for a holder with no trainer.
        self._outage(f"the server has lost {self._name} or its last steps: {cause.split(';')[0]}")

    def behind(self, steps: int) -> None:
        """A server that is always too slow is one outage, however often it is caught up."""
        if "behind" in self._said:
            self._said.add("outage")
        elif "outage" not in self._said:
            self._said.add("behind")
            self._outage(f"the server has fallen {steps} steps behind {self._name}")

    def answered(self, *, caught_up: bool) -> None:
        self.fault = None
        if caught_up:
            self._said.discard("outage")

    def overtaken(self, step: int, server_step: int) -> None:
        self._say_once(
            "overtaken",
            f"another holder has committed step {step} of {self._name}, so the server does not "
            f"get this trainer's amaxes before step {server_step}. {_GOES_ON}. Give each trainer "
            "a session of its own, unless they record the same amaxes",
        )

    def deleted(self) -> None:
        self._say_once(
            "deleted",
            f"{self._name} was deleted on the server, which gets no more steps. {_GOES_ON}; "
            "load_state_dict(state_dict()) opens a new session",
        )

    def report_refused(self, error: Error) -> None:
        self._say_once(
            "report",
            f"the server takes the steps of {self._name}, but its metrics lack the trainer's "
            f"counts and kernel times, which it refuses: {error}. Is it older than this client?",
        )

    def _outage(self, what: str) -> None:
        # Numbered, since Python shows a warning with the same text only once.
        again = f" (outage {self._outages + 1})" if self._outages else ""
        message = f"{what}{again}. {_GOES_ON}, and the server is caught up in the background"
        self._outages += self._say_once("outage", message)

    def _say_once(self, topic: str, message: str) -> bool:
        with self._lock:
            if topic in self._said:
                return False
            self._said.add(topic)
        # The id grants access to the session, and warnings end up in logs.
        message = message.replace(f' "{self._id}"', "")
        try:
            warnings.warn(f"fp8d: {message}", SessionWarning, stacklevel=1)
        except SessionWarning:
            # Under -W error. Raised here, it would only end the background thread.
            _LOGGER.warning("fp8d: %s", message)
        return True
