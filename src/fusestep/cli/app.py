"""The commands and their options."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from fusestep.cli.bench import report, workloads
from fusestep.cli.bench.run import run_benchmark
from fusestep.cli.demo.text import read_text
from fusestep.cli.demo.train import run_demo
from fusestep.cli.support import UsageError, choose_device
from fusestep.errors import FusestepError

app = typer.Typer(
    help="The optimizer step for PyTorch: fused, guarded and exactly resumable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]


@app.command()
def demo(
    text: Annotated[
        Path | None,
        typer.Argument(
            help="A file or folder, in any encoding. By default, Python's standard library.", readable=False
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to train.")] = 45.0,
    device: Device = None,
) -> None:
    """Train a small byte-level GPT, and time its step beside torch's."""
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be a number above 0, not {seconds}")
    run_demo(read_text(text), choose_device(device), seconds, _console())


@app.command()
def bench(
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Any of {', '.join(workloads.WORKLOADS)}. May be repeated."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps for each contender.")] = 30,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    output: Annotated[Path | None, typer.Option(help="Also write the JSON to this file.")] = None,
) -> None:
    """Time the step on this machine, beside torch and the bandwidth floor."""
    target = choose_device(device)
    chosen = workloads.select(workload, target)
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise UsageError(f"cannot write {output}: give a file in a folder that exists")
    results = run_benchmark(chosen, target, steps, _console(stderr=True))
    text = json.dumps(results, indent=2)
    if as_json:
        print(text)
    else:
        report.show(results, _console())
    if output is not None:
        output.write_text(text + "\n")
    if wrong := report.disagreements(results):
        raise UsageError(f"results differ from the baseline's, so their times mean nothing: {', '.join(wrong)}")


def _console(stderr: bool = False) -> Console:
    """Markup is off, since file names and samples are printed."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def main() -> None:
    try:
        app(prog_name="fusestep")
    except (UsageError, FusestepError, OSError, torch.OutOfMemoryError) as error:
        print(f"fusestep: {error}", file=sys.stderr)
        sys.exit(1)
