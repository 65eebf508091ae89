"""The gRPC channel to one server."""

from __future__ import annotations

import re
from typing import TypeVar

import grpc

from fp8d._errors import ClosedError, DeadlineExceededError, UnavailableError, from_rpc_error
from fp8d._info import server_info
from fp8d.v1 import service_pb2, service_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")

_HANDSHAKE_SECONDS = 20.0
_LOOPBACK = re.compile(r"(127\.[\d.]+|localhost|\[::1\]):\d+")


class Connection:
    """Makes calls and turns their failures into fp8d errors. Thread-safe."""

    def __init__(self, address: str, wait: float, timeout: float | None) -> None:
        self.address = address
        self._timeout = timeout
        self._closed = False
        options = [
            # The transport keeps to the server's limit, which is unknown until the first reply.
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_send_message_length", -1),
            ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(address))),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            # A shared subchannel would pass an earlier client's backoff on to this one.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._channel = grpc.insecure_channel(address, options)
        self.stub = service_pb2_grpc.Fp8ServiceStub(self._channel)
        try:
            self.limits = server_info(self._handshake(wait)).limits
        except BaseException:
            self.close()
            raise

    def _handshake(self, wait: float) -> service_pb2.GetServerInfoResponse:
        seconds = wait or self._timeout or _HANDSHAKE_SECONDS
        request = service_pb2.GetServerInfoRequest()
        try:
            return self.call(self.stub.GetServerInfo, request, seconds, wait_for_ready=wait > 0)
        except DeadlineExceededError:
            raise UnavailableError(f"no server answered at {self.address} in {seconds} s") from None

    def call(
        self,
        rpc: grpc.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        timeout: float | None = None,
        wait_for_ready: bool = False,
    ) -> Response:
        try:
            return rpc(request, timeout=timeout or self._timeout, wait_for_ready=wait_for_ready)
        # gRPC reports a closed channel as ValueError, or as CANCELLED to a call in flight.
        except (grpc.RpcError, ValueError) as error:
            if self._closed:
                raise ClosedError(f"the client of {self.address} is closed") from None
            if isinstance(error, grpc.RpcError):
                raise from_rpc_error(error, self.address) from None
            raise

    def close(self) -> None:
        self._closed = True
        self._channel.close()
