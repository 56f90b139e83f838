"""Print the workloads' results as a table, and list the wrong ones. The studies share ``make_table``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fusestep.cli.bench.workloads import Workload


def make_table(titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Return a table whose first ``text_columns`` columns are aligned left, and the rest, the numbers, right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    return table


def new_row(workload: Workload, dtype: torch.dtype) -> dict[str, Any]:
    """Return the entries of a row of results that describe its workload."""
    sizes = {"tensors": len(workload.shapes), "parameters": workload.size}
    return {"title": workload.title, "dtype": str(dtype).removeprefix("torch."), **sizes}


def show(results: Mapping[str, Any], console: Console, over_fastest_peer: bool = False) -> None:
    """Print the rows. Speed-ups are over each row's first contender, unless ``over_fastest_peer``."""
    console.print(f"Wall clock from call to completion, median of {results['steps']} steps.")
    table = make_table(["workload", "optimizer", "ms", "speed-up", "of floor", "B/param"], [], text_columns=2)
    for row in results["rows"]:
        labels = [row["title"], f"{row['dtype']}, {row['tensors']:,} tensor{'s' * (row['tensors'] > 1)}"]
        if "skipped" in row:
            table.add_row("\n".join([*labels, row["skipped"], ""]), "skipped")
        else:
            labels += [f"floor {row['floor_ms']:.2f} ms at {row['bandwidth_gb_s']:,.0f} GB/s", ""]
            table.add_row(
                "\n".join(labels), *map("\n".join, zip(*_contender_cells(row, over_fastest_peer), strict=True))
            )
    console.print(table)


def _contender_cells(row: Mapping[str, Any], over_fastest_peer: bool) -> list[list[str]]:
    others = [result for name, result in row["contenders"].items() if name != "fusestep"]
    baseline = min(others, key=lambda result: result["ms"]) if over_fastest_peer else others[0]
    return [
        [
            name if result["agrees"] else f"{name} (WRONG)",
            f"{result['ms']:.2f}",
            f"{baseline['ms'] / result['ms']:.2f}x",
            f"{row['floor_ms'] / result['ms']:.0%}",
            f"{result['peak_bytes_per_parameter']:.2f}",
        ]
        for name, result in row["contenders"].items()
    ]


def disagreements(results: Mapping[str, Any]) -> list[str]:
    """Return a description of each contender whose update differs from the baseline's on a workload."""
    return [
        f"{name} on {row['workload']} in {row['dtype']}"
        for row in results["rows"]
        for name, result in row.get("contenders", {}).items()
        if not result["agrees"]
    ]
