"""Training through fp8d.torch: its speed, its overheads and its loss curves."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from bench import (
    client_time,
    decoder,
    grouped,
    layers,
    lora_loss,
    loss_curves,
    overhead,
    whole_models,
)
from bench.failures import Failures
from bench.report import Table

PARTS = ["models", "lora", "layers", "decoder", "loss", "sweep", "client", "overhead"]
PARTS += ["grouped", "moe", "moe_loss"]
# These download a model, so they run only if they are named.
OPTIONAL_PARTS = ["lora_loss"]


def run(parts: Sequence[str], device: str, with_peers: bool, out: Path) -> Iterator[Table]:
    """Goes on past whatever fails, and raises at the end."""
    failures = Failures()
    measures: list[tuple[str, Callable[[], Iterator[Table]]]] = [
        ("models", partial(whole_models.run, device, with_peers, out, failures)),
        ("lora", partial(whole_models.lora, device, with_peers, failures)),
        ("lora_loss", partial(lora_loss.run, device, out)),
        ("grouped", partial(grouped.run, device, with_peers, failures)),
        ("moe", partial(whole_models.moe, device, with_peers, out, failures)),
        ("moe_loss", partial(loss_curves.moe, device, failures)),
        ("layers", partial(layers.run, device, with_peers, out, failures)),
        ("decoder", partial(decoder.run, device, with_peers, out, failures)),
        ("loss", partial(loss_curves.run, device, with_peers, out, failures)),
        ("sweep", partial(layers.sweep, device, failures)),
        ("client", partial(client_time.calls, device)),
        ("client", partial(client_time.precompute, device)),
        ("overhead", partial(overhead.host_time, device, failures)),
        ("overhead", partial(overhead.step_costs, device, out, failures)),
        # Last, since the profiler can leave launches slower.
        ("overhead", partial(overhead.guard_launches, device, failures)),
    ]
    for part, measure in measures:
        if part in parts:
            torch.cuda.empty_cache()
            start = time.perf_counter()
            with failures.attempt(part):
                yield from (table for table in measure() if table.rows)
            print(f"({part}: {time.perf_counter() - start:.0f} s)", flush=True)
    failures.raise_any()
