"""The servers behind a client's addresses: who answers there now, and who should get new work."""

from __future__ import annotations

import random
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from fp8d._errors import ClosedError, DeadlineExceededError, Error, UnavailableError
from fp8d._info import server_info
from fp8d._transport.addresses import Addresses, Target
from fp8d._transport.connection import Connection
from fp8d._transport.credentials import Metadata
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.retrying_channel import Server
from fp8d._transport.scope import current_scope, deadline
from fp8d._transport.settings import Settings
from fp8d._transport.stripes import Stripes
from fp8d.v1 import service_pb2

_Key = TypeVar("_Key")

_HANDSHAKE_SECONDS = 20.0
# So that one address that has gone silent does not hold up the others for long.
_PROBE_SECONDS = 5.0
# Clients that start together must not all take the first of equals, whatever seed they have set.
_tie_break = random.SystemRandom().random


@dataclass(frozen=True)
class Survey:
    # Each process once, even if it has several addresses.
    servers: list[Server]
    # Of the addresses that gave no answer.
    faults: list[Error]

    def with_room(self, device: str = "") -> list[Server]:
        """Those that take new sessions on a device whose name starts so, least loaded first."""
        fit = [
            server
            for server in self.servers
            if not server.info.draining and any(name.startswith(device) for name in server.devices)
        ]
        return sorted(fit, key=lambda s: (s.info.session_count / len(s.devices), _tie_break()))


class Servers:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._addresses = Addresses(settings.address)
        self.several = self._addresses.several
        self._lock = threading.Lock()
        self._closed = False
        # An address that has left its name is kept only while a session uses it.
        self._links: weakref.WeakValueDictionary[Target, Stripes] = weakref.WeakValueDictionary()
        self._current: list[Stripes] = []

    def first(self, wait: float) -> Server:
        """The best server of a new client. It waits `wait` seconds for any to answer."""
        seconds = wait or self.settings.timeout or _HANDSHAKE_SECONDS
        budget = RetryBudget(wait)
        try:
            with deadline(seconds):
                while True:
                    survey = self.survey(_PROBE_SECONDS if self.several else seconds)
                    if survey.servers:
                        return (survey.with_room() or survey.servers)[0]
                    budget.await_server(describe_outage(survey.faults))
        except DeadlineExceededError:
            address = self.settings.address
            raise UnavailableError(f"no server answered at {address} in {seconds} s") from None

    def survey(self, seconds: float = _PROBE_SECONDS) -> Survey:
        """Resolves the names again, and asks every address at once."""
        links = {link: (link.connection, ()) for link in self._connect(self._addresses.resolve())}
        answers = _gather(links, service_pb2.GetServerInfoRequest(), seconds)
        servers: dict[str, Server] = {}
        faults: list[Error] = []
        for link, answer in answers.items():
            if isinstance(answer, Error):
                faults.append(answer)
            elif answer.instance_id not in servers:
                servers[answer.instance_id] = Server(link.connection, link, server_info(answer))
        return Survey(list(servers.values()), faults)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            links = list(self._links.values())
        for link in links:
            link.connection.close()
            link.close()

    def _connect(self, targets: list[Target]) -> list[Stripes]:
        self.settings.check_process()
        with self._lock:
            if self._closed:
                raise ClosedError(f"the client of {self.settings.address} is closed")
            self._current = [
                self._links.get(target) or Stripes(Connection(target, self.settings), self.settings)
                for target in targets
            ]
            self._links.update(zip(targets, self._current, strict=True))
            return self._current


def ask(servers: Iterable[Server], request: Message) -> dict[Server, Any]:
    """Each server's response, or its Error."""
    return _gather({s: (s.connection, s.pin) for s in servers}, request, _PROBE_SECONDS)


def describe_outage(faults: list[Error]) -> str:
    """Raises any of them that waiting will not mend."""
    for fault in faults:
        if not isinstance(fault, UnavailableError):
            raise fault
    return "; ".join(map(str, faults))


def _gather(
    whom: Mapping[_Key, tuple[Connection, Metadata]], request: Message, seconds: float
) -> dict[_Key, Any]:
    seconds = min(seconds, current_scope().remaining() or seconds)
    pending = {key: to.start(request, metadata, seconds) for key, (to, metadata) in whom.items()}
    answers = {}
    for key, finish in pending.items():
        try:
            answers[key] = finish()
        except ClosedError:
            raise
        except DeadlineExceededError:
            address = whom[key][0].address
            answers[key] = UnavailableError(f"no server answered at {address} in {seconds:.3g} s")
        except Error as error:
            # A traceback would tie the error to this frame, and so to itself.
            answers[key] = error.with_traceback(None)
    return answers
