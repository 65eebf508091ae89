"""Results as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Cell = str | float | None
Row = Mapping[str, Cell]


def _format(heading: str, cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    whole = isinstance(cell, int) or (heading == "GB/s" and cell >= 100)
    digits = 0 if whole else 1 if heading.endswith("µs") else 2
    return f"{cell:.{digits}f}"


@dataclass
class Table:
    """Prints its rows as they are added, since a run takes minutes."""

    title: str
    rows: list[Row] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        lines = self.markdown().splitlines()
        print("\n".join(["", *lines] if len(self.rows) == 1 else lines[-1:]), flush=True)

    def markdown(self) -> str:
        first = self.rows[0]
        rule = ["---" if isinstance(cell, str) else "--:" for cell in first.values()]
        body = [[_format(*item) for item in row.items()] for row in self.rows]
        lines = ["| " + " | ".join(cells) + " |" for cells in (list(first), rule, *body)]
        return "\n".join([f"### {self.title}", "", *lines, ""])


def write_chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """Bars of fp8d's and torch.compile's kernel times, with each floor marked."""
    from matplotlib.figure import Figure

    def column(heading: str) -> list[float]:
        return [float(row[heading] or 0) for row in rows]

    figure = Figure(figsize=(8, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    floors = [
        time / over for time, over in zip(column("fp8d µs"), column("Over floor"), strict=True)
    ]
    for offset, label, color, times in (
        (-0.2, "fp8d", "#1b6ca8", column("fp8d µs")),
        (0.2, "torch.compile", "#b8bec6", column("Compiled µs")),
    ):
        axes.barh([i + offset for i in range(len(rows))], times, 0.4, label=label, color=color)
        for i, (time, floor) in enumerate(zip(times, floors, strict=True)):
            end = (max(time, floor), i + offset)
            axes.annotate(f"{time:.0f}", end, (4, -3), textcoords="offset points", fontsize=8)
    axes.scatter(floors, range(len(rows)), 400, "#d1495b", marker="|", label="floor")
    axes.set_yticks(range(len(rows)), [str(row["Operation"]) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("µs (shorter is better)")
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
