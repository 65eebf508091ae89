"""One client of the soak."""

import collections
import contextlib
import random
import time

import grpc

import fp8d
from fp8d.v1 import service_pb2_grpc
from layer_reference import operands
from reference import DelayedSlot

TIMEOUT = 240
# Of the sessions that are left to expire.
SHORT_LEASE = 1
HISTORY_LEN = 8


class User:
    """Keeps one session and one connection for the whole soak, and opens a client for each round.

    Every other user is on the Unix socket, and so shares memory with the server.
    """

    def __init__(self, server, number, seed):
        self.server, self.number = server, number
        self.random = random.Random(f"{seed} {number}")
        self.address = server.unix_address if number % 2 else server.address
        self.channel = self.new_channel()
        self.stub = service_pb2_grpc.Fp8ServiceStub(self.channel)
        # What the session's slot "x" and its step must be.
        self.slot, self.step = DelayedSlot(history_len=HISTORY_LEN), 0
        self.passes, self.counts = 0, collections.Counter()
        session = server.client.session(history_len=HISTORY_LEN, lease=3600, keep_alive=False)
        x, weight, bias, _ = operands(24, 64, 48)
        # The server keeps the weight's casts from its first use on.
        fc = session.linear("fc", weight, bias, recipe="tensorwise")
        fc.backward(fc.forward(x))
        self.session_id = session.id
        session.detach()
        self.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=TIMEOUT)

    def new_channel(self):
        options = {
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": 0,
            "grpc.http2.bdp_probe": 0,
        }
        return grpc.insecure_channel(self.address, list(options.items()))

    def dawdle(self):
        """Waits for a time that is before, during or after a call's work."""
        time.sleep(self.moment())

    def moment(self):
        return 10 ** self.random.uniform(-4.5, -1)

    @contextlib.contextmanager
    def connected(self):
        with (
            fp8d.connect(self.address, timeout=TIMEOUT) as self.client,
            self.client.attach(self.session_id) as self.session,
        ):
            yield

    def play(self, acts, until, stop):
        """Does every act, in a random order, and again until the time is up."""
        with self.connected():
            while True:
                for act in self.random.sample(acts, len(acts)):
                    if stop.is_set():
                        return
                    self.counts[act(self) or act.__name__] += 1
                self.passes += 1
                if time.monotonic() >= until:
                    return

    def close(self):
        self.channel.close()
        self.server.client.attach(self.session_id, keep_alive=False).delete()
