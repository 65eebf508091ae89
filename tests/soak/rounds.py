"""Runs the users in rounds, and measures the server at rest between them."""

import collections
import concurrent.futures
import contextlib
import os
import re
import threading
import time
from pathlib import Path

import raw
from soak import good, unruly
from soak.user import User

MIB = 1 << 20
# After every round, these must come back to where they began.
EXACT = ["sessions", "sockets", "queued_bytes", "used_bytes"]
# These keep some of their peak, in malloc's arenas, the pools and gRPC's threads. A GPU's driver
# may open a file when it first needs it.
ALLOWED_GROWTH = {
    "resident_bytes": 64 * MIB,
    "cached_bytes": 64 * MIB,
    "threads": 16,
    "descriptors": 2,
}


def open_files(process):
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(descriptor)


def measure(server):
    process = Path(f"/proc/{server.process.pid}")
    files = list(open_files(process))
    status = dict(re.findall(r"(\w+):\s+(\d+)", (process / "status").read_text()))
    totals = collections.Counter()
    for sample in server.samples():
        if sample.name.startswith("fp8d_"):
            totals[sample.name, sample.labels.get("state")] += int(sample.value)
    return {
        "calls": totals["fp8d_calls_total", None],
        "sessions": totals["fp8d_sessions", None],
        "sockets": sum(name.startswith("socket:") for name in files),
        "descriptors": len(files),
        "queued_bytes": totals["fp8d_queued_bytes", None],
        "used_bytes": totals["fp8d_memory_bytes", "used"],
        "cached_bytes": totals["fp8d_memory_bytes", "cached"],
        "resident_bytes": int(status["VmRSS"]) << 10,
        "threads": int(status["Threads"]),
    }


def measure_at_rest(server, start):
    """Waits for abandoned sessions to expire, and for all else to be given back."""
    last = {}

    def excess():
        last.update(measure(server))
        return {name: (start[name], last[name]) for name in EXACT if last[name] > start[name]}

    assert raw.eventually(lambda: not excess(), 60), f"not given back (before, after): {excess()}"
    return last


def growth(rests, name):
    """How far the lowest of the last quarter lies above the highest of the first half."""
    values = [rest[name] for rest in rests]
    return min(values[len(values) * 3 // 4 :]) - max(values[: len(values) // 2])


def play_round(users, seconds):
    until, stop = time.monotonic() + seconds, threading.Event()
    with concurrent.futures.ThreadPoolExecutor(len(users)) as pool:
        plays = [pool.submit(user.play, good.ACTS + unruly.ACTS, until, stop) for user in users]
        try:
            for play in concurrent.futures.as_completed(plays):
                play.result()
        finally:
            stop.set()


def soak(server, clients, rounds, seconds, seed, report=lambda rest: None):
    """Returns how often each act was done. Raises at the first wrong answer, or on any growth."""
    empty = measure(server)
    users = [User(server, number, seed) for number in range(clients)]
    start, rests = measure(server), []
    for _ in range(rounds):
        play_round(users, seconds / rounds)
        rests.append(measure_at_rest(server, start))
        report(rests[-1])
    for user in users:
        user.close()
    measure_at_rest(server, empty | {"sockets": start["sockets"] - clients})

    assert server.metric("fp8d_calls_total", code="INTERNAL") == 0
    for name, allowed in ALLOWED_GROWTH.items():
        # A sanitizer holds freed memory back, and has its own check for leaks.
        if name != "resident_bytes" or "FP8D_SANITIZE" not in os.environ:
            assert growth(rests, name) <= allowed, f"{name} grew: {[r[name] for r in rests]}"
    return sum((user.counts for user in users), collections.Counter())
