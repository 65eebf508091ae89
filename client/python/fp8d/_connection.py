"""The gRPC channel to one server."""

from __future__ import annotations

import contextlib
import os
import random
import re
import threading
import time
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import grpc

from fp8d._credentials import Metadata, Tls, channel_credentials, token_metadata
from fp8d._errors import (
    BusyError,
    ClosedError,
    DeadlineExceededError,
    UnavailableError,
    from_rpc_error,
)
from fp8d._info import server_info
from fp8d._scope import Scope, current_scope, deadline
from fp8d.v1 import service_pb2, service_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")

_HANDSHAKE_SECONDS = 20.0
_BUSY_SECONDS = 30.0
_FIRST_BACKOFF_SECONDS, _LAST_BACKOFF_SECONDS = 0.002, 0.25
_RELEASE_SECONDS, _RELEASE_WAIT_SECONDS = 60.0, 2.0
_LOOPBACK = re.compile(r"(127\.[\d.]+|localhost|\[::1\]):\d+")
# The global generator may be seeded by the caller, whose sequence must not depend on the load.
_JITTER = random.SystemRandom()


class Connection:
    """Makes calls and turns their failures into fp8d errors. Thread-safe."""

    def __init__(
        self, address: str, wait: float, timeout: float | None, tls: Tls | None, token: str | None
    ) -> None:
        self.address = address
        self._credentials = None if tls is None else channel_credentials(tls)
        self._metadata = token_metadata(token)
        self.timeout = timeout or None
        self._closed = False
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._channels: list[grpc.Channel] = []
        self.channel = self.open_channel()
        self.stub = service_pb2_grpc.Fp8ServiceStub(self.channel)
        try:
            info = server_info(self._handshake(wait))
        except BaseException:
            self.close()
            raise
        self.limits, self.devices = info.limits, info.devices

    def open_channel(self) -> grpc.Channel:
        """A channel with a socket of its own, which `close` closes."""
        options = [
            # The transport keeps to the server's limit, which is unknown until the first reply.
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_send_message_length", -1),
            ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(self.address))),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            # Or channels would share a socket, and an earlier client's backoff with it.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        with self._lock:
            self.check_open()
            if self._credentials is None:
                channel = grpc.insecure_channel(self.address, options)
            else:
                channel = grpc.secure_channel(self.address, self._credentials, options)
            self._channels.append(channel)
            return channel

    def call(
        self,
        rpc: grpc.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        *,
        size: int | None = None,
        patience: float = _BUSY_SECONDS,
        wait_for_ready: bool | None = None,
    ) -> Response:
        """Keeps to the current scope, and tries a busy server again for `patience` seconds.

        `size` bounds a request with tensors, so that it need not wait behind others' large ones.
        """
        self.check_process()
        metadata = self._metadata
        if size is not None:
            metadata += (("fp8d-request-bytes", str(size)),)
        scope = current_scope()
        if self.timeout:
            scope = scope.with_default(self.timeout)
        give_up = min(time.monotonic() + patience, scope.expiry)
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                return self._attempt(rpc, request, scope, metadata, wait_for_ready)
            except BusyError:
                if time.monotonic() + 2 * backoff > give_up:
                    raise
            scope.sleep(backoff * _JITTER.uniform(0.5, 1))
            backoff = min(2 * backoff, _LAST_BACKOFF_SECONDS)

    def release(self, rpc: grpc.UnaryUnaryMultiCallable[Request, Any], *requests: Request) -> None:
        """Frees things on the server, even for a call that was cancelled or is out of time.

        It waits for the answers briefly, and never raises, which would hide the call's outcome.
        The session's end frees what is left.
        """
        if self.forked:
            return
        answers = threading.Semaphore(0)
        with contextlib.suppress(ValueError, CancelledError, DeadlineExceededError):
            for request in requests:
                # gRPC holds the callback and so the future, which it would cancel if dropped.
                future = rpc.future(request, _RELEASE_SECONDS, self._metadata)
                future.add_done_callback(lambda _: answers.release())
            with deadline(_RELEASE_WAIT_SECONDS):
                for _ in requests:
                    answers.acquire(timeout=current_scope().remaining())

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.forked:
            raise ClosedError(
                f"the client of {self.address} was opened by process {self._process}, and its "
                "sockets and shared memory cannot be used after a fork; start the child with "
                'the "spawn" method and connect there'
            )

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the client of {self.address} is closed") from None

    def close(self) -> None:
        if self.forked:
            return
        with self._lock:
            self._closed = True
        for channel in self._channels:
            channel.close()

    def _attempt(
        self,
        rpc: grpc.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        scope: Scope,
        metadata: Metadata,
        wait_for_ready: bool | None,
    ) -> Response:
        timeout = scope.remaining()
        try:
            if scope.cancellation is None:
                return rpc(request, timeout, metadata, wait_for_ready=wait_for_ready)
            future = rpc.future(request, timeout, metadata)
            response: Response = scope.cancellation.wait_for(future)
            return response
        except grpc.FutureCancelledError:
            raise CancelledError from None
        # gRPC reports a closed channel as ValueError, or as CANCELLED to a call in flight.
        except (grpc.RpcError, ValueError) as error:
            self.check_open()
            if isinstance(error, grpc.RpcError):
                raise from_rpc_error(error, self.address) from None
            raise

    def _handshake(self, wait: float) -> service_pb2.GetServerInfoResponse:
        seconds = wait or self.timeout or _HANDSHAKE_SECONDS
        request = service_pb2.GetServerInfoRequest()
        try:
            with deadline(seconds):
                return self.call(self.stub.GetServerInfo, request, wait_for_ready=wait > 0)
        except DeadlineExceededError:
            raise UnavailableError(f"no server answered at {self.address} in {seconds} s") from None
