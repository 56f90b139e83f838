"""Run the chosen workloads and studies, show their results, and list the contenders whose results are wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rich.console import Console

from fusestep.cli.bench import checkpoints, finetuning, memory, muon, report, rules, sharded, sparse, steps, trainer
from fusestep.cli.bench.run import run_benchmark
from fusestep.cli.bench.settings import Settings
from fusestep.cli.bench.workloads import WORKLOADS
from fusestep.cli.support import UsageError


class Study(Protocol):
    """A part of the benchmark with a table of its own. Most are modules."""

    def run(self, settings: Settings) -> dict[str, Any]: ...

    def show(self, results: Mapping[str, Any], console: Console) -> None: ...


#: A study's name here is its ``--workload`` and its key in the results.
STUDIES: dict[str, Study] = {
    **rules.STUDIES,
    "sparse": sparse,
    "muon": muon,
    "sharded": sharded,
    "capture": steps,
    "finetune": finetuning,
    "trainer": trainer,
    "checkpoint": checkpoints,
    "memory": memory,
}
NAMES = (*WORKLOADS, *STUDIES)


def run(names: Sequence[str] | None, settings: Settings) -> dict[str, Any]:
    """Run the named workloads and studies, or by default all that suit the device. Return results ready for JSON."""
    for name in names or ():
        if name not in NAMES:
            raise UsageError(f"there is no workload '{name}'; choose from {', '.join(NAMES)}")
    names = names or [name for name in NAMES if name in STUDIES or settings.device.type in WORKLOADS[name].devices]
    chosen = {name: WORKLOADS[name] for name in names if name in WORKLOADS}
    results = run_benchmark(chosen, settings.device, settings.steps, settings.log)
    for name, study in STUDIES.items():
        if name in names:
            settings.log.print(f"{name} ...")
            results[name] = study.run(settings)
    return results


def show(results: Mapping[str, Any], console: Console) -> None:
    console.print(f"{results['device']}; torch {results['torch']}")
    if results["rows"]:
        report.show(results, console)
    for name, study in STUDIES.items():
        if name in results:
            study.show(results[name], console)


def disagreements(results: Mapping[str, Any]) -> list[str]:
    """Return a description of each contender whose result differs from its baseline's."""
    rows = [row for name in STUDIES for row in results.get(name, {}).get("rows", ())]
    wrong = [
        f"{name} on {row['title']}" for row in rows for name, r in row.get("contenders", {}).items() if not r["agrees"]
    ]
    wrong += checkpoints.disagreements(results["checkpoint"]) if "checkpoint" in results else []
    return [*report.disagreements(results), *wrong]
