"""Training through fp8d.torch: its loss curves, its speed and the client's share of the time."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from bench import decoder, loss_curves, overhead
from bench.report import Table

PARTS = ["loss", "decoder", "overhead"]


def run(parts: Sequence[str], device: str, with_peers: bool, out: Path) -> Iterator[Table]:
    """Goes on past a part that fails, and raises at the end."""
    measures: list[tuple[str, Callable[[], Iterator[Table]]]] = [
        ("overhead", partial(overhead.calls, device)),
        ("overhead", partial(overhead.precompute, device)),
        ("loss", partial(loss_curves.run, device, with_peers, out)),
        ("decoder", partial(decoder.run, device, with_peers)),
    ]
    failed = []
    for part, measure in measures:
        try:
            if part in parts:
                yield from measure()
        except Exception:
            traceback.print_exc()
            failed.append(part)
    if failed:
        raise RuntimeError(f"these training benchmarks failed, as shown above: {failed}")
