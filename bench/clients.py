"""A real fp8d for the Python client to call, and the clock that such calls are timed by."""

from __future__ import annotations

import contextlib
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import fp8d
from bench import BIN_DIR


@dataclass(frozen=True)
class Server:
    device: str
    tcp: str
    unix: str
    metrics: str

    def kernel_seconds(self) -> float:
        """The time of all its kernels so far."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics", timeout=30) as response:
            text = response.read().decode()
        return sum(map(float, re.findall(r"fp8d_kernel_duration_seconds_sum{.*} (\S+)", text)))


@contextlib.contextmanager
def serve(device: str, *more_flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as directory:
        unix = f"unix:{directory}/fp8d"
        flags = [f"--listen=127.0.0.1:0,{unix}", "--metrics_listen=127.0.0.1:0", "--minloglevel=1"]
        command = [str(BIN_DIR / "fp8d"), f"--device={device}", *flags, *more_flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout is not None
                ready = re.search(r"listen=([^\s,]+)\S* metrics=(\S+)", process.stdout.readline())
                if ready is None:
                    raise RuntimeError("fp8d did not start")
                yield Server(device, ready[1], unix, ready[2])
            finally:
                process.terminate()


def wall_seconds(*works: Callable[[], object], rounds: int) -> NDArray[np.float64]:
    """One row of samples for each work. They take turns, after two rounds of warming up."""
    samples = np.empty((len(works), rounds + 2))
    for turn in range(rounds + 2):
        for index, work in enumerate(works):
            start = time.perf_counter()
            work()
            samples[index, turn] = time.perf_counter() - start
    return samples[:, 2:]


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    return [float(np.median(row)) for row in wall_seconds(*works, rounds=rounds)]


def shared_copy(session: fp8d.Session, tensor: torch.Tensor) -> torch.Tensor:
    shared: torch.Tensor = session.empty(tensor.shape, tensor.dtype, device=tensor.device)
    return shared.copy_(tensor.detach())


def local_cast(x: torch.Tensor) -> torch.Tensor:
    """A dynamic E4M3 cast with one scale, as bytes."""
    scale = (448 / x.abs().max().double()).float()
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def check_cast(name: str, found: fp8d.Quantized, expected: torch.Tensor) -> None:
    if not torch.equal(found.data.view(torch.uint8), expected):
        raise AssertionError(f"{name}: fp8d's bytes differ from PyTorch's")
