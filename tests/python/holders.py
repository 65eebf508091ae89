"""A holder of a session in either client, behind the commands of tests/client/session_driver.cc."""

import contextlib
import signal
import subprocess
from unittest import mock

import numpy as np

import fp8d

WIDTH = 16
_CODES = {
    fp8d.StepLostError: "STEP_LOST",
    fp8d.LostError: "DATA_LOSS",
    fp8d.NotFoundError: "NOT_FOUND",
    fp8d.AlreadyExistsError: "ALREADY_EXISTS",
}


class RefusedError(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


def filled(value, rows=WIDTH):
    return np.full((rows, WIDTH), value, "f")


class PythonHolder:
    def __init__(self, addresses, token_file=None, *tls):
        tls = fp8d.Tls(*tls) if tls else None
        self._client = fp8d.connect(addresses, reconnect=30, token_file=token_file, tls=tls)
        self._layers = {}
        self.close = self._client.close

    def open(self, lease=0):
        self.session = self._client.session(lease=lease)
        return self.session.id

    def attach(self, session_id):
        self.session = self._client.attach(session_id)

    def stalled(self):
        """No renewal of the lease is sent meanwhile."""
        return mock.patch(
            "fp8d._transport.lease.Scope", side_effect=fp8d.UnavailableError("stalled")
        )

    def do(self, verb, name="", first=0, second=0):
        """Returns the first element of each result. To `set`, 0 means that a tensor stays."""
        try:
            results = self._do(verb, name, first, second)
        except tuple(_CODES) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            raise RefusedError(code, error) from error
        return tuple(float(np.ravel(result)[0]) for result in results or ())

    def _do(self, verb, name, first, second):
        session, weight, bias = self.session, filled(first), filled(second)[0]
        if verb == "restart":
            return session.restart_step()
        if verb in ("step", "refresh"):
            return [getattr(session, verb)()]
        if verb == "cast":
            return [session.quantize(filled(first, 1), delayed=name).scale]
        if verb == "make":
            self._layers[name] = session.linear(name, weight, bias, "bf16")
            return None
        layer = self._layers[name] = self._layers.get(name) or session.layer(name)
        if verb == "set":
            return layer.set_weights(weight if first else None, bias if second else None)
        if verb == "accumulate":
            y = layer.forward(filled(1, 1))
            layer.backward(filled(first, 1), accumulate=True)
            return [y]
        if verb == "delete":
            return self._layers.pop(name).close()
        return {"get": layer.weights, "fetch": layer.fetch_gradients}[verb]()


class CppHolder:
    def __init__(self, bin_dir, addresses, *files):
        command = [bin_dir / "session_driver", addresses, *files]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def open(self, lease=0):
        return self._ask("open", "-", lease)

    def attach(self, session_id):
        self._ask("attach", session_id)

    @contextlib.contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def do(self, *command):
        return tuple(map(float, self._ask(*command).split()))

    def close(self):
        with self._process:
            self._process.kill()

    def _ask(self, *command):
        print(*command, file=self._process.stdin, flush=True)
        code, _, rest = self._process.stdout.readline().rstrip("\n").partition(" ")
        if code != "ok":
            raise RefusedError(code or "the driver has exited", rest)
        return rest


@contextlib.contextmanager
def holder_of(language, bin_dir, addresses, *files):
    python = language == "python"
    holder = PythonHolder(addresses, *files) if python else CppHolder(bin_dir, addresses, *files)
    with contextlib.closing(holder):
        yield holder
