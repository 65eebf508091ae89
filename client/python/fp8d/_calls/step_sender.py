"""The background thread that brings a trainer's committed steps to the server."""

from __future__ import annotations

import atexit
import math
import threading
import time
import weakref
from collections import deque
from concurrent.futures import CancelledError

from fp8d._calls.step_requests import ObserveBuilder, add_report, merge
from fp8d._calls.trainer import StepRecord, Trainer
from fp8d._errors import (
    BusyError,
    ClosedError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    StaleStepError,
    UnavailableError,
)
from fp8d._recovery.outage_log import OutageLog
from fp8d._recovery.server_slots import ServerSlots
from fp8d._recovery.session_failover import SessionFailover
from fp8d._transport.interrupts import interruptible
from fp8d._transport.scope import Cancellation, Scope, current_scope, expiry_after
from fp8d.v1 import run_pb2, session_pb2

# An attempt's deadline doubles from the first to the last, so a very slow server is reached too.
_FIRST_ATTEMPT_SECONDS, _LAST_ATTEMPT_SECONDS = 2.0, 32.0
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.05, 2.0
# A backlog beyond either is replaced by one import.
_MAX_BACKLOG_STEPS, _MAX_BACKLOG_SECONDS = 256, 5.0
# Another holder that catches the server up deletes the session just before its import.
_REAPPEAR_SECONDS = 1.0
# How long a call that must not stall waits for the backlog, if that can be expected to be enough.
_BRIEF_SECONDS, _PROMPT_CALL_SECONDS = 0.5, 0.05
_CLOSE_SECONDS = 2.0
# Steps gather for this long, or until there are about this many, unless a caller waits for them.
_GATHER_SECONDS, _GATHER_STEPS = 0.2, 16
_IDLE_SECONDS, _POLL_SECONDS = 1.0, 0.02
_PASSING = (UnavailableError, DeadlineExceededError, BusyError)


class StepSender:
    """Thread-safe. It refers to no Session, so that a dropped one is freed.

    Attributes:
        trainer_step: The trainer's open step, as far as its records have shown.
    """

    def __init__(
        self,
        failover: SessionFailover,
        trainer: Trainer,
        slots: ServerSlots,
        log: OutageLog,
        step: int,
    ) -> None:
        self._failover, self._trainer, self._slots, self._log = failover, trainer, slots, log
        self.trainer_step = self._sent_step = self._awaited = step
        self._deleted = False
        self._backlog: deque[StepRecord] = deque()
        self._observe = ObserveBuilder()
        self._call_seconds: deque[float] = deque([0.0], maxlen=3)
        # The step whose call had no answer, and so may have been committed.
        self._unanswered: int | None = None
        self._must_renew, self._reports = failover.displaced, True
        self._lagging = self._finishing = False
        self._missing_since = math.inf
        self._gathered = time.monotonic(), step
        self._progress, self._nudged = threading.Condition(), threading.Event()
        self._stop = Cancellation()
        self._thread = threading.Thread(target=self._loop, name="fp8d-steps", daemon=True)
        _RUNNING.add(self)
        with interruptible:
            self._thread.start()

    def wait(self, step: int) -> None:
        """Returns once the server has the steps before this one. Raises as a call would."""
        if self._has_sent(step):
            return
        settings, faults = self._failover.settings, self._log.faults
        scope, end = (
            current_scope().with_default(settings.timeout),
            expiry_after(settings.reconnect),
        )
        self._nudge()
        while not self._wait_for(step, _POLL_SECONDS):
            scope.remaining()
            if self._log.faults > faults and (fault := self._log.fault):
                if not isinstance(fault, _PASSING):
                    raise type(fault)(*fault.args)
                if time.monotonic() >= end:
                    raise UnavailableError(f"{fault} (after waiting {settings.reconnect:g} s)")

    def wait_briefly(self, step: int) -> bool:
        """Whether the server has those steps. It does not wait for one that is slow or away."""
        if self._has_sent(step):
            return True
        if self._log.fault or self._lagging or min(self._call_seconds) > _PROMPT_CALL_SECONDS:
            return False
        self._nudge()
        self._lagging = not self._wait_for(step, _BRIEF_SECONDS)
        return not self._lagging

    def finish(self) -> None:
        """Has the thread send what is left and end. It does not wait, so finalizers may call it."""
        if not self._failover.settings.forked:
            self._finishing = True
            self._trainer.wake()

    def close(self) -> None:
        """Sends what is left, unless the server is away, and ends the thread."""
        if self._failover.settings.forked:
            return
        self._join(_CLOSE_SECONDS)
        self._join(_MAX_BACKLOG_SECONDS, until_fault=True)
        self._stop.cancel()
        self._join(2 * _FIRST_ATTEMPT_SECONDS)

    def _join(self, seconds: float, until_fault: bool = False) -> None:
        end = time.monotonic() + seconds
        # Repeated, since the thread may begin to wait just after it is woken.
        while self._thread.is_alive() and time.monotonic() < end:
            if until_fault and self._log.fault:
                return
            self.finish()
            self._nudge()
            self._thread.join(_POLL_SECONDS)

    def _nudge(self) -> None:
        with interruptible:
            self._nudged.set()

    def _has_sent(self, step: int) -> bool:
        return self._sent_step >= step or self._deleted or self._stop.requested.is_set()

    def _wait_for(self, step: int, seconds: float) -> bool:
        with interruptible, self._progress:
            self._awaited = max(self._awaited, step)
            return self._progress.wait_for(lambda: self._has_sent(step), seconds)

    def _loop(self) -> None:
        failures = 0
        while not self._stop.requested.is_set():
            finishing = self._finishing
            try:
                self._take(0 if finishing or self._backlog or self._must_renew else _IDLE_SECONDS)
                if self._backlog or self._must_renew:
                    self._attempt(failures)
                    if not (self._backlog or self._must_renew or self._awaited > self._sent_step):
                        self._gather()
                elif finishing:
                    break
                failures = 0
            except (CancelledError, ClosedError):
                break
            # Nothing may end the thread while the session is open.
            except Exception as error:
                self._fail(error)
                if finishing:
                    break
                self._nudged.wait(min(_FIRST_PAUSE_SECONDS * 2**failures, _LAST_PAUSE_SECONDS))
                self._nudged.clear()
                failures = min(failures + 1, 16)
        self._stop.request()
        self._failover.unfollow(self._log)

    def _gather(self) -> None:
        """Lets a few steps queue up, since calls in a row take far less CPU than calls apart.

        A call at once would also compete for the GIL just when the trainer starts its next step.
        """
        now, step = time.monotonic(), self.trainer_step
        (then, earlier), self._gathered = self._gathered, (now, step)
        step_seconds = (now - then) / max(1, step - earlier)
        self._nudged.wait(min(_GATHER_SECONDS, _GATHER_STEPS * step_seconds))
        self._nudged.clear()

    def _take(self, seconds: float) -> None:
        backlog = self._backlog
        if records := self._trainer.take_steps(seconds):
            self.trainer_step = records[-1].step + 1
            backlog.extend(records)
        late = len(backlog) * min(self._call_seconds) > _MAX_BACKLOG_SECONDS
        if self._deleted:
            backlog.clear()
            self._slots.fold(self.trainer_step)
        elif len(backlog) > 2 and (late or len(backlog) > _MAX_BACKLOG_STEPS):
            # The first stays as it is, since the server may have its counts already.
            first = backlog.popleft()
            self._backlog = deque([first, merge(list(backlog))])

    def _renew_and_send(self) -> None:
        if self._must_renew:
            self._renew()
        if self._backlog:
            self._send_next()

    def _attempt(self, failures: int) -> None:
        failover = self._failover
        seconds = min(_FIRST_ATTEMPT_SECONDS * 2**failures, _LAST_ATTEMPT_SECONDS)
        # A call that can be cancelled costs gRPC a thread, which only a retry is worth.
        Scope(expiry_after(seconds), self._stop if failures else None).run(self._renew_and_send)
        self._missing_since, failover.restorable = math.inf, True
        if not self._backlog:
            # The server has not caught up if more steps were committed meanwhile.
            self._take(0)
        step = min(self._backlog[0].step if self._backlog else math.inf, self.trainer_step)
        self._slots.fold(int(step))
        if self._must_renew:
            return
        if not self._backlog:
            self._lagging = False
        self._log.answered(caught_up=not self._backlog)
        with self._progress:
            self._sent_step = int(step)
            self._progress.notify_all()

    def _renew(self) -> None:
        """Learns the server's step. On the way, recovery restores a session that was lost."""
        failover = self._failover
        step = failover.ledger.enter(failover.call(session_pb2.RenewSessionRequest()).session.step)
        if self._backlog and self._backlog[0].step == self._unanswered:
            if step == self._backlog[0].step + 1 and failover.imported_step < step:
                self._backlog.popleft()
            self._unanswered = None
        self._must_renew = False

    def _send_next(self) -> None:
        failover, backlog = self._failover, self._backlog
        record, step = backlog[0], failover.ledger.step
        if record.step > step:
            self._log.behind(record.step - step)
            failover.displace(f"the session is {record.step - step} steps behind", record.step)
            self._renew()
        elif record.step < step:
            passed = [record for record in backlog if record.step < step]
            if passed[-1].step >= failover.imported_step:
                self._log.overtaken(passed[-1].step, step)
            failover.run(self._run, merge(passed), False)
            for _ in passed:
                backlog.popleft()
        else:
            self._commit(record)

    def _commit(self, record: StepRecord) -> None:
        self._unanswered, start = record.step, time.monotonic()
        try:
            self._failover.run(self._run, record, True)
        except StaleStepError:
            self._must_renew = True
        else:
            self._call_seconds.append(time.monotonic() - start)
            self._backlog.popleft()
        self._unanswered = None

    def _run(self, record: StepRecord, commit: bool) -> None:
        try:
            self._call(record, commit, self._reports)
        except BusyError:
            raise
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            # The histories matter more than the metrics.
            self._call(record, commit, report=False)
            if isinstance(error, InvalidArgumentError):
                self._reports = False
            self._log.report_refused(error)

    def _call(self, record: StepRecord, commit: bool, report: bool) -> None:
        binding, ledger = self._failover.binding, self._failover.ledger
        run = run_pb2.RunRequest(step=record.step)
        if commit:
            if ledger.step != record.step:
                raise StaleStepError("the session was restored at a later step")
            amaxes = record.amaxes + self._slots.amaxes(record.step)
            requests = self._observe.build(amaxes, binding.capacity.described_items)
            for request in requests[:-1]:
                request.step = record.step
                binding.call(request)
            if requests:
                run.operations.add().observe.CopyFrom(requests[-1])
        if report:
            add_report(run, record)
        if commit:
            run.operations.add().step.SetInParent()
            ledger.enter(binding.call(run).results[-1].step.step)
        elif report:
            binding.call(run)

    def _fail(self, error: Exception) -> None:
        self._must_renew = True
        if isinstance(error, NotFoundError):
            self._failover.restorable = False
            self._missing_since = min(self._missing_since, time.monotonic())
            if time.monotonic() - self._missing_since > _REAPPEAR_SECONDS:
                self._log.deleted()
                self._deleted, self._must_renew = True, False
        elif isinstance(error, DeadlineExceededError):
            address = self._failover.binding.server.address
            self._log.failed(UnavailableError(f"the server at {address} did not answer in time"))
        else:
            # A copy, since the traceback would keep its frames alive.
            fault = type(error)(*error.args) if isinstance(error, Error) else Error(repr(error))
            self._log.failed(fault)


_RUNNING: weakref.WeakSet[StepSender] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that returns from native code during finalization can abort the process."""
    senders = list(_RUNNING)
    for sender in senders:
        sender.finish()
    for sender in senders:
        sender.close()
