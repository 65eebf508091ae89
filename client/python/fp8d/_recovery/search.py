"""Opens a session on the best of a client's servers, or finds the one that has it."""

from __future__ import annotations

from typing import NamedTuple

from fp8d._errors import Error, NotFoundError, SessionExpiredError, UnavailableError
from fp8d._recovery.servers import Servers, Survey, ask, describe_outage
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.retrying_channel import Server
from fp8d._transport.scope import current_scope
from fp8d.v1 import session_pb2

Opening = session_pb2.CreateSessionRequest | session_pb2.ImportSessionRequest


def progress(copy: session_pb2.Session) -> tuple[int, int]:
    """Orders the copies of a session."""
    return copy.step, copy.generation


class Search(NamedTuple):
    """Which servers have a session. It renews no lease, so that stale copies expire."""

    survey: Survey
    copies: dict[Server, session_pb2.Session]
    # Of the servers that answered that they lack it.
    denials: dict[Server, NotFoundError]
    # Of the addresses that gave neither answer.
    faults: list[Error]

    @staticmethod
    def of(servers: Servers, session_id: str, confirm: bool = True) -> Search:
        survey = servers.survey()
        answers = ask(survey.servers, session_pb2.GetSessionRequest(session_id=session_id))
        copies = {s: a.session for s, a in answers.items() if not isinstance(a, Error)}
        denials = {s: a for s, a in answers.items() if isinstance(a, NotFoundError)}
        faults = [a for s, a in answers.items() if s not in copies and s not in denials]
        search = Search(survey, copies, denials, [*survey.faults, *faults])
        if confirm and not copies and len(denials) > 1:
            # It may have moved between two servers' answers.
            return Search.of(servers, session_id, confirm=False)
        return search

    def best(self) -> Server:
        """A crash in mid-move leaves a copy behind, and a paused one may have been moved."""
        return max(self.copies, key=lambda s: (progress(self.copies[s]), not self.copies[s].paused))

    def in_doubt(self, server: Server) -> bool:
        """Whether an address that gave no answer may have a newer copy than this server's."""
        copy = self.copies[server]
        return bool(self.faults) and (copy.moving or copy.expired)


def open_session(
    servers: Servers, request: Opening, preferred: Server | None
) -> tuple[Server, session_pb2.Session]:
    scope = current_scope().with_default(servers.settings.timeout)
    return scope.run(_open, servers, request, preferred)


def find_session(servers: Servers, session_id: str) -> tuple[Server, session_pb2.Session]:
    return current_scope().with_default(servers.settings.timeout).run(_find, servers, session_id)


def _open(
    servers: Servers, request: Opening, preferred: Server | None
) -> tuple[Server, session_pb2.Session]:
    budget = RetryBudget(servers.settings.reconnect)
    while True:
        try:
            server = preferred or _choose(servers.survey(), request.device)
            return server, server.call(request).session
        except UnavailableError as error:
            if preferred is None:
                budget.await_server(str(error))
            preferred = None


def _find(servers: Servers, session_id: str) -> tuple[Server, session_pb2.Session]:
    budget = RetryBudget(servers.settings.reconnect)
    while True:
        search = Search.of(servers, session_id)
        faults = search.faults
        if search.copies and not search.in_doubt(server := search.best()):
            renew = session_pb2.RenewSessionRequest(session_id=session_id)
            try:
                return server, server.call(renew).session
            except UnavailableError as error:
                faults = [error]
        elif not faults:
            denials = search.denials.values()
            raise max(denials, key=lambda error: isinstance(error, SessionExpiredError))
        budget.await_server(describe_outage(faults))


def _choose(survey: Survey, device: str) -> Server:
    willing = survey.with_room()
    # Where no server has the device, one of them says so.
    for server in [s for s in willing if device in s.devices] or willing:
        return server
    stopping = [UnavailableError(f"the server at {s.address} is stopping") for s in survey.servers]
    raise UnavailableError(describe_outage([*stopping, *survey.faults]))
