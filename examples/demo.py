"""Starts an fp8d server and runs its main job: dynamic and delayed casts, then a linear layer."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import select
import subprocess
import sys
import tempfile
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from prometheus_client.parser import text_string_to_metric_families
from safetensors import SafetensorError, safe_open

import fp8d

Weights = dict[str, NDArray[Any]]

# These keep a run on a checkpoint of any size quick and small.
MAX_TENSORS = 8
MAX_ELEMENTS = 1 << 22
MAX_WIDTH = 1 << 15

# Each step multiplies the weights by one of these. The jump shows the price of delayed scaling:
# it clips for one step, until the history has seen the new amax.
GROWTH = (1.0, 0.9, 2.0, 2.0, 1.5)
RECIPES = ("delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16")
TOKENS = 256
START_SECONDS = 120
READY = re.compile(r"fp8d ready: listen=(\S+) metrics=(\S+) device=(.+)")


class DemoError(Exception):
    """A fault that the user can put right, told in one line."""


def seeded_weights() -> Weights:
    rng = np.random.default_rng(0)
    shapes = {"qkv": (2304, 768), "out": (768, 768), "up": (3072, 768), "down": (768, 3072)}
    # Student's t has the heavy tails of trained weights.
    return {
        f"{name}.weight": (0.02 * rng.standard_t(8, shape)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def leading_corner(shape: Sequence[int]) -> tuple[slice, ...]:
    corner, room = [], MAX_ELEMENTS
    for size in reversed(shape):
        kept = min(size, room, MAX_WIDTH)
        corner.append(slice(kept))
        room //= kept
    return tuple(reversed(corner))


def file_weights(path: Path) -> Weights:
    """Reads a few of the file's matrices, or the leading corners of large ones."""
    if not path.is_file():
        raise DemoError(f"{path}: no such file")
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in sorted(file.keys())}
            shapes = {
                name: part.get_shape()
                for name, part in slices.items()
                if part.get_dtype() in ("F32", "BF16", "F16") and 0 not in part.get_shape()
            }
            # Higher ranks are often masks, and rank 1 is biases: matrices say the most.
            names = [name for name, shape in shapes.items() if len(shape) == 2]
            names = (names or [name for name, shape in shapes.items() if shape])[:MAX_TENSORS]
            weights = {name: slices[name][leading_corner(shapes[name])] for name in names}
    except (OSError, SafetensorError) as error:
        raise DemoError(f"{path}: not a readable safetensors file: {error}") from None
    if not weights:
        raise DemoError(f"{path}: no fp32, bf16 or fp16 tensor to cast")
    cut = sum(list(weight.shape) != shapes[name] for name, weight in weights.items())
    note = f", {cut} of them in part" if cut else ""
    print(f"Data: {len(weights)} of the {len(slices)} tensors in {path.name}{note}")
    return weights


@contextlib.contextmanager
def running_server(binary: Path, device: str) -> Iterator[tuple[str, ...]]:
    """Yields the server's address, its metrics address and its device."""
    if not binary.is_file():
        raise DemoError(f"{binary}: no such server; ./dev build makes it")
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", f"--device={device}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([binary.resolve(), *flags], stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            assert process.stdout
            readable, _, _ = select.select([process.stdout], [], [], START_SECONDS)
            ready = READY.match(process.stdout.readline().decode() if readable else "")
            if not ready:
                log.seek(0)
                last_words = log.read().strip().rpartition("\n")[2]
                raise DemoError(f"the server did not start: {last_words or 'it gave no reason'}")
            yield ready.groups()
        finally:
            process.terminate()


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}")
    for first, *rest in cells:
        print(f"  {first:<{widths[0]}}", *map(str.rjust, rest, widths[1:]), sep="  ")


def sqnr(exact: Sequence[NDArray[Any]], approximate: Sequence[NDArray[Any]]) -> str:
    """Signal to noise over the elements that are finite in both."""
    signal = noise = 0.0
    for left, right in zip(exact, approximate, strict=True):
        finite = np.isfinite(left) & np.isfinite(right)
        values = left[finite].astype(np.float64)
        signal += np.square(values).sum()
        noise += np.square(values - right[finite].astype(np.float64)).sum()
    return f"{10 * math.log10(signal / noise):.1f} dB" if signal and noise else "exact"


def show_dynamic(client: fp8d.Client, weights: Weights) -> None:
    rows = []
    for name, q in client.quantize(weights).items():
        weight = weights[name]
        rows.append(
            (
                name,
                f"{weight.dtype} {'x'.join(map(str, weight.shape))}",
                f"{q.amax:.4g}",
                f"{q.scale:.6g}",
                q.nonfinite,
                sqnr([weight], [q.dequantize()]),
                f"{weight.nbytes / (q.data.nbytes + q.scale_inv.nbytes):.2f}x",
            )
        )
    header = ("tensor", "input", "amax", "scale", "nonfinite", "SQNR", "compression")
    print_table("Dynamic scaling to E4M3, one batch", header, rows)


def show_delayed(session: fp8d.Session, weights: Weights) -> None:
    rows, first = [], next(iter(weights))
    for step, growth in enumerate(GROWTH):
        with np.errstate(over="ignore"):
            batch = {name: (w * growth).astype(w.dtype) for name, w in weights.items()}
        results = session.quantize(batch, delayed=True)
        session.step()
        rows.append(
            (
                step,
                f"{growth}x",
                f"{results[first].amax:.4g}",
                f"{results[first].scale:.6g}",
                sum(q.clipped for q in results.values()),
                sqnr(list(batch.values()), [q.dequantize() for q in results.values()]),
            )
        )
    header = ("step", "weights", "amax", "scale", "clipped", "SQNR")
    print_table(f"Delayed scaling of the batch (amax and scale are {first}'s)", header, rows)


def show_linear(session: fp8d.Session, name: str, weight: NDArray[Any]) -> None:
    weight = weight.reshape(-1, weight.shape[-1])[:MAX_WIDTH]
    n, k = weight.shape
    rng = np.random.default_rng(1)
    x, dy = (rng.standard_normal((TOKENS, width)).astype(ml_dtypes.bfloat16) for width in (k, n))
    with np.errstate(invalid="ignore"):
        x64, w64, dy64 = (tensor.astype(np.float64) for tensor in (x, weight, dy))
        exact = x64 @ w64.T, dy64 @ w64, dy64.T @ x64
    rows = []
    for recipe in RECIPES:
        fc = session.linear(recipe, weight, recipe=recipe)
        y = fc.forward(x)
        dx, dw, _ = fc.backward(dy)
        rows.append((recipe, *(sqnr([a], [b]) for a, b in zip(exact, (y, dx, dw), strict=True))))
    title = f"Linear layer {TOKENS}x{k}x{n}, with {name} on the server: SQNR against fp64"
    print_table(title, ("recipe", "Y", "dX", "dW"), rows)


def show_kernels(metrics_address: str) -> None:
    url = f"http://{metrics_address}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    totals: dict[str, dict[str, float]] = defaultdict(dict)
    for family in families:
        if family.name == "fp8d_kernel_duration_seconds":
            for sample in family.samples:
                totals[sample.labels["kernel"]][sample.name.rpartition("_")[2]] = sample.value
    rows = [
        (kernel, int(t["count"]), f"{t['sum'] / t['count'] * 1e6:,.1f}", f"{t['sum'] * 1e3:,.2f}")
        for kernel, t in sorted(totals.items())
        if t["count"]
    ]
    print_table(f"Kernel times, from {url}", ("kernel", "launches", "mean us", "total ms"), rows)


def run(binary: Path, device: str, path: Path | None) -> None:
    if path is None:
        print("Data: seeded weights of one transformer block")
    weights = file_weights(path) if path else seeded_weights()
    with (
        running_server(binary, device) as (address, metrics_address, device_in_use),
        fp8d.connect(address) as client,
        client.session(label="demo") as session,
    ):
        print(f"Server: fp8d {client.info().version} at {address}\nDevice: {device_in_use}")
        show_dynamic(client, weights)
        show_delayed(session, weights)
        show_linear(session, *next(iter(weights.items())))
        show_kernels(metrics_address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .safetensors file of weights")
    parser.add_argument("--server-binary", type=Path, required=True, help="the path of fp8d")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu or cuda:N")
    arguments = parser.parse_args()
    try:
        run(arguments.server_binary, arguments.device, arguments.file)
    except (DemoError, fp8d.Error) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
