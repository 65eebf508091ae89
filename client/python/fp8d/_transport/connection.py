"""The gRPC channels to one address."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, TimeoutError
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fp8d._errors import (
    BusyError,
    ClosedError,
    DeadlineExceededError,
    Error,
    UnauthenticatedError,
    UnavailableError,
    from_rpc_error,
)
from fp8d._transport.addresses import Target
from fp8d._transport.credentials import Metadata
from fp8d._transport.interrupts import interruptible, no_thread_can_start, uninterrupted
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.scope import Scope, current_scope, deadline, expiry_after
from fp8d._transport.settings import Settings
from fp8d.v1 import service_pb2, service_pb2_grpc

_BUSY_SECONDS = 30.0
_RELEASE_SECONDS, _RELEASE_WAIT_SECONDS = 60.0, 2.0
# How soon a call notices that the server's machine has vanished: after one or two of these.
_PING_MILLISECONDS = 20_000
# Each method has a request type of its own.
_METHODS = {
    GetMessageClass(method.input_type): method.name
    for method in service_pb2.DESCRIPTOR.services_by_name["Fp8Service"].methods
}


class RawMethod(NamedTuple):
    """One that takes and returns serialized messages, on the channel of that number."""

    path: str
    channel: int


class _Channel(NamedTuple):
    channel: grpc.Channel
    credentials: grpc.ChannelCredentials | None
    rpcs: dict[type | RawMethod, Any]


class Connection:
    """Makes the call that a request's type stands for, and raises fp8d's errors. Thread-safe."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.address = target.address
        self._target, self._settings = target, settings
        self._closed = False
        self._lock = threading.Lock()
        self._credentials = settings.credentials
        # By number. Each has a socket of its own, and 0 takes all but raw methods' calls.
        self._channels: dict[int, _Channel] = {}
        # With those of replaced certificates, which may have calls in flight.
        self._opened: list[grpc.Channel] = []

    @property
    def authorization(self) -> str:
        """As calls carry it now; empty without a token."""
        return dict(self._credentials.metadata).get("authorization", "")

    def call(
        self,
        request: Message | bytes,
        metadata: Metadata = (),
        rpc: RawMethod | None = None,
    ) -> Any:
        """Keeps to the current scope, and tries a busy server again for a while.

        A serialized request needs its `rpc`. A token that is being rotated gets `reconnect` seconds
        to reach both this client's file and the server's.
        """
        settings, scope = self._settings, current_scope()
        settings.check_process()
        if settings.timeout:
            scope = scope.with_default(settings.timeout)
        method, budget, credentials = rpc or type(request), None, self._credentials
        while True:
            token = credentials.metadata
            try:
                return self._attempt(method, request, scope, token + metadata)
            except (BusyError, UnauthenticatedError) as error:
                busy = isinstance(error, BusyError)
                if not busy and not credentials.reload_token():
                    raise
                if credentials.metadata != token:
                    continue
                budget = budget or RetryBudget(_BUSY_SECONDS if busy else settings.reconnect)
                if time.monotonic() + 2 * budget.pause > min(budget.end, scope.expiry):
                    raise
            budget.sleep(scope)

    def start(self, request: Message, metadata: Metadata, seconds: float) -> Callable[[], Any]:
        """Makes one attempt, in the background; returns the function that awaits its answer."""
        try:
            rpc, headers = self._rpc(type(request)), self._credentials.metadata + metadata
            # Ctrl-C could come after gRPC has counted the future, and before it has started the
            # thread that serves the channel's futures. Then none of them would ever end.
            with interruptible:
                future = uninterrupted(lambda: rpc.future(request, seconds, headers)).result()
        except ValueError:
            self._check_open()
            raise

        def finish() -> Any:
            cancellation = current_scope().cancellation
            try:
                with interruptible:
                    response = cancellation.wait_for(future) if cancellation else future.result()
            except grpc.FutureCancelledError:
                raise CancelledError from None
            except grpc.RpcError as error:
                self._check_open()
                fault = self._fault(error)
                if isinstance(fault, UnauthenticatedError) and self._credentials.reload_token():
                    with deadline(seconds), contextlib.suppress(UnauthenticatedError):
                        return self.call(request, metadata)
                    fault = UnavailableError(f"the server at {self.address} refuses: {fault}")
                raise fault from None
            self._credentials.accepted = True
            return response

        return finish

    def release(self, *requests: Message) -> None:
        """Frees things on the server, even for a call that was cancelled or is out of time.

        It waits for the answers briefly, and never raises, which would hide the call's outcome.
        The session's end frees what is left.
        """
        if self._settings.forked:
            return

        def send(expiry: float) -> None:
            scope = Scope(expiry, None)
            for request in requests:
                with contextlib.suppress(Error):
                    self._attempt(type(request), request, scope, self._credentials.metadata)

        try:
            sent = uninterrupted(lambda: send(expiry_after(_RELEASE_SECONDS)))
        except RuntimeError as error:
            if not no_thread_can_start(error):
                raise
            send(current_scope().limited_to(_RELEASE_WAIT_SECONDS).expiry)
            return
        with contextlib.suppress(CancelledError, DeadlineExceededError, TimeoutError):
            seconds = current_scope().limited_to(_RELEASE_WAIT_SECONDS).remaining()
            with interruptible:
                sent.exception(seconds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        with interruptible:
            for channel in self._opened:
                channel.close()

    def _rpc(self, method: type | RawMethod) -> Any:
        number = method.channel if isinstance(method, RawMethod) else 0
        found = self._channels.get(number)
        if found is None or found.credentials is not self._credentials.channel:
            found = self._open_channel(number)
        if isinstance(method, RawMethod) and method not in found.rpcs:
            found.rpcs[method] = found.channel.unary_unary(method.path)
        return found.rpcs[method]

    def _open_channel(self, number: int) -> _Channel:
        options: list[tuple[str, int | str]] = [
            # The transport keeps to the server's limit, which is unknown until the first reply.
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_send_message_length", -1),
            ("grpc.enable_http_proxy", int(not self._target.direct)),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", _PING_MILLISECONDS),
            ("grpc.keepalive_timeout_ms", _PING_MILLISECONDS),
            ("grpc.http2.ping_timeout_ms", _PING_MILLISECONDS),
            ("grpc.http2.max_pings_without_data", 0),
            # Or channels would share a socket, and an earlier client's backoff with it.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self._target.authority:
            options.append(("grpc.default_authority", self._target.authority))
        with self._lock, interruptible:
            self._check_open()
            credentials, found = self._credentials.channel, self._channels.get(number)
            if found and found.credentials is credentials:
                return found
            if credentials is None:
                channel = grpc.insecure_channel(self.address, options)
            else:
                channel = grpc.secure_channel(self.address, credentials, options)
            self._opened.append(channel)
            stub = service_pb2_grpc.Fp8ServiceStub(channel)
            self._channels[number] = found = _Channel(
                channel, credentials, {kind: getattr(stub, name) for kind, name in _METHODS.items()}
            )
            return found

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the client of {self._settings.address} is closed") from None

    def _fault(self, error: grpc.RpcError) -> Error:
        fault = from_rpc_error(error, self.address)
        if isinstance(fault, UnavailableError):
            self._credentials.reload_tls()
        return fault

    def _attempt(
        self, method: type | RawMethod, request: Message | bytes, scope: Scope, metadata: Metadata
    ) -> Any:
        timeout = scope.remaining()
        try:
            rpc = self._rpc(method)
            with interruptible:
                if scope.cancellation is None:
                    return rpc(request, timeout, metadata)
                return scope.cancellation.wait_for(rpc.future(request, timeout, metadata))
        except grpc.FutureCancelledError:
            raise CancelledError from None
        # gRPC reports a closed channel as ValueError, or as CANCELLED to a call in flight.
        except (grpc.RpcError, ValueError) as error:
            self._check_open()
            if isinstance(error, grpc.RpcError):
                raise self._fault(error) from None
            raise
