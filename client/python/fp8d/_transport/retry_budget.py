"""How long attempts may go on, and the pauses between them."""

from __future__ import annotations

import random
import time

from fp8d._errors import DeadlineExceededError, UnavailableError
from fp8d._transport.scope import Scope, current_scope

_FIRST_SECONDS, _LAST_SECONDS = 0.002, 0.25
# The global generator may be seeded by the caller, whose sequence must not depend on the load.
_JITTER = random.SystemRandom()


class RetryBudget:
    """For attempts that may go on for `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.end = time.monotonic() + seconds
        self.pause = _FIRST_SECONDS

    def sleep(self, scope: Scope) -> None:
        scope.sleep(self.pause * _JITTER.uniform(0.5, 1))
        self.pause = min(2 * self.pause, _LAST_SECONDS)

    def await_server(self, fault: str) -> None:
        """Sleeps; or raises with `fault` in the message, if the time or the deadline is up."""
        if time.monotonic() >= self.end:
            waited = f" (after waiting {self._seconds:g} s)" if self._seconds else ""
            raise UnavailableError(fault + waited) from None
        scope = current_scope()
        self.pause = min(self.pause, max(0.0, scope.expiry - time.monotonic()))
        self.sleep(scope)
        try:
            scope.remaining()
        except DeadlineExceededError as error:
            raise DeadlineExceededError(f"{error}, and {fault}") from None
