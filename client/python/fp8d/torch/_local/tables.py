"""The tables through which kernels use a history: one on each device, with a row for each slot."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

import fp8d_engine
from fp8d._tensors.frameworks import outside_inference_mode
from fp8d.torch._local import engine
from fp8d.torch._local.engine import to_dlpack

# Tables are int32, so that a copy keeps every bit.
_ROW_WORDS = fp8d_engine.ROW_BYTES // 4
_TOTALS = fp8d_engine.TOTALS_OFFSET // 4
_AMAX = fp8d_engine.AMAX_OFFSET // 4
_ELEMENTS = fp8d_engine.ELEMENTS_OFFSET // 4
_SAMPLES = fp8d_engine.SAMPLES_OFFSET // 4
# A table that grows moves, which leaves earlier CUDA graphs with scales that no longer advance.
_MIN_ROWS = 1 << 14
# Nothing says when a graph has had its last replay, so what one has captured is never freed.
_CAPTURED: dict[int, Tensor] = {}


class DeviceTables:
    """Casts read their scales from the table of their device, and add what they find to it.

    A commit is work on the stream: it copies the tables to the host, has the history take them in
    there, and copies the new scales back. So nothing waits for the GPU, and a CUDA graph can hold a
    commit. The other methods that change the tables wait for the GPU. Thread-safe.

    Attributes:
        loaded_amaxes: Those of the open step that came with a checkpoint, for the next commit.
    """

    def __init__(self, history: fp8d_engine.History) -> None:
        self._history = history
        self._lock = threading.RLock()
        self._rows = 0
        self.loaded_amaxes: Sequence[tuple[str, str, float]] = ()
        self._tables: dict[torch.device, Tensor] = {}
        self._views: dict[tuple[int, torch.device], Tensor] = {}
        # Where a commit gathers the tables.
        self._staging = torch.empty(0, device="cpu")

    def __contains__(self, device: torch.device) -> bool:
        return device in self._tables

    def add_rows(self, slots: Sequence[tuple[str, str]]) -> list[int]:
        """Takes each slot's name and format."""
        with self._lock:
            self.wait()
            rows = [self._history.add_row(*slot) for slot in slots]
            self._rows += len(rows)
            self._write(_TOTALS)
        return rows

    def add_device(self, device: torch.device) -> None:
        with self._lock:
            if device not in self._tables:
                self._replace_tables(self._tables | {device: _new_table(0, device)}, _TOTALS)

    def restart(self, open_amaxes: Sequence[tuple[str, str, float]]) -> None:
        """Takes the history's scales, and replaces what the open step has found."""
        with self._lock:
            self.loaded_amaxes = open_amaxes
            self._write(_ROW_WORDS)

    def view(self, first: int, count: int, device: torch.device) -> Tensor:
        if (view := self._views.get((first, device))) is None:
            with self._lock:
                self.add_device(device)
                view = self._tables[device][first : first + count].view(torch.uint8)
                self._views[first, device] = view
        return view

    def note_stream(self, stream: int) -> None:
        """Call it before work on `stream` uses the tables. The default stream is never captured."""
        if stream and torch.cuda.is_current_stream_capturing():
            _CAPTURED.update({id(t): t for t in (*self._tables.values(), self._staging)})

    def amaxes(self) -> Tensor:
        """By row, the largest that any device has found in the open step. It does not wait."""
        with self._lock:
            gathered = self._gather().view(len(self._tables), self._rows, _ROW_WORDS)
            return gathered[..., _AMAX].amax(0).view(torch.float32)

    def set_amaxes(self, rows: Tensor, amaxes: Tensor) -> None:
        """They are at least what `amaxes()` gave, and on its device, as `rows` is."""
        self._tables[rows.device][:, _AMAX].index_copy_(0, rows, amaxes.view(torch.int32))

    def counts(self) -> list[tuple[int, int, int, int]]:
        """As `History.counts`, with the open step's."""
        with self._lock:
            self.wait()
            return self._history.counts(to_dlpack(self._gather().cpu()), len(self._tables))

    def qualities(self) -> list[tuple[float, float, float] | None]:
        """As `History.qualities`."""
        with self._lock:
            self.wait()
            return self._history.qualities(to_dlpack(self._gather().cpu()), len(self._tables))

    def forget_samples(self, first: int, count: int) -> None:
        with self._lock, outside_inference_mode():
            self.wait()
            for table in self._tables.values():
                table[first : first + count, _SAMPLES:] = 0
            for row in range(first, first + count):
                self._history.forget_quality(row)

    def commit(self, amaxes: Sequence[tuple[str, str, float]]) -> None:
        with self._lock:
            self._drop_idle_cpu()
            gathered, staging = self._gather(), self._staging
            home = gathered.device
            stream = engine.current_stream(home)
            self.note_stream(stream)
            staging.copy_(gathered, non_blocking=True)
            arguments = engine.open_device(home), stream, to_dlpack(staging), len(self._tables)
            try:
                self._history.commit(*arguments, [*amaxes, *self.loaded_amaxes])
                self._scatter(gathered)
            except BaseException:
                # Ctrl-C cannot stop the native call, and the tables must follow the history.
                self._scatter(gathered)
                raise
            finally:
                self.loaded_amaxes = ()

    def wait(self) -> None:
        for device in self._tables:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _gather(self) -> Tensor:
        """The tables' rows, one table after another, on the CPU if it has one of them."""
        if not self._tables:
            self.add_device(engine.CPU)
        home = engine.CPU if engine.CPU in self._tables else next(iter(self._tables))
        if len(self._tables) == 1:
            return self._tables[home][: self._rows]
        return torch.cat([table[: self._rows].to(home) for table in self._tables.values()])

    def _scatter(self, gathered: Tensor) -> None:
        """Gives every table the rows that a commit has left in the staging memory."""
        if len(self._tables) == 1:
            gathered.copy_(self._staging, non_blocking=True)
            return
        first = self._tables[gathered.device][: self._rows]
        first.copy_(self._staging[: self._rows], non_blocking=True)
        for table in self._tables.values():
            table[: self._rows].copy_(first)

    def _drop_idle_cpu(self) -> None:
        """The CPU's table makes each commit wait, so it goes after a step with no cast there."""
        if len(self._tables) < 2 or (table := self._tables.get(engine.CPU)) is None:
            return
        if table[: self._rows, _ELEMENTS:].any():
            return
        others = {d: t for d, t in self._tables.items() if d != engine.CPU}
        home = next(iter(others))
        self.set_amaxes(torch.arange(self._rows, device=home), self.amaxes().to(home))
        self._views.clear()
        self._replace_tables(others, 0)

    def _replace_tables(self, tables: dict[torch.device, Tensor], words: int) -> None:
        """After an exception, the old tables are still in use, with their staging memory."""
        self.wait()
        before = self._tables, self._staging
        try:
            self._tables = tables
            self._write(words)
        except BaseException:
            self._tables, self._staging = before
            raise

    def _write(self, words: int) -> None:
        """Makes room for every row, and writes each row's first `words` from the history."""
        with outside_inference_mode():
            self.wait()
            fresh = _new_table(self._rows, engine.CPU)
            self._history.reset(to_dlpack(fresh))
            for device, old in self._tables.items():
                if len(old) < self._rows:
                    self._tables[device] = _new_table(max(2 * self._rows, _MIN_ROWS), device)
                    self._tables[device][: len(old)] = old
                    self._views.clear()
                self._tables[device][: self._rows, :words] = fresh[:, :words]
            if len(self._staging) != (rows := self._rows * len(self._tables)):
                staging = _new_table(rows, engine.CPU)
                self._staging = staging if engine.CPU in self._tables else staging.pin_memory()
            self.wait()


def _new_table(rows: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, _ROW_WORDS, dtype=torch.int32, device=device)
