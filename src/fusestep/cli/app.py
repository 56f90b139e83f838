"""The commands and their options. Each command's docstring is its ``--help`` text."""

from __future__ import annotations

import json
import math
import sys
import warnings
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from fusestep.checkpoint import conversion, files
from fusestep.cli import inspection
from fusestep.cli.bench import suite
from fusestep.cli.bench.settings import Settings
from fusestep.cli.demo.optimizers import OptimizerKind
from fusestep.cli.demo.text import read_text
from fusestep.cli.demo.train import Length, run_demo
from fusestep.cli.support import UsageError, choose_device, printable
from fusestep.errors import FusestepError

app = typer.Typer(
    help="The optimizer step for PyTorch: fused, guarded and exactly resumable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

#: The exit status for a checkpoint that shows no damage, but that fusestep does not read. Usage errors have 2.
_NOT_READ = 3
_CHECKPOINT_HELP = "A .safetensors, .oam or .pt file, or the folder of a sharded run, a Trainer or save_pretrained."
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]


def _parse_path(typed: str) -> Path:
    """Parse a path. A shell leaves ``~`` alone in quotes and after ``--option=``."""
    return files.as_path(typed, folder=True)


@app.command()
def demo(
    text: Annotated[
        Path | None,
        typer.Argument(
            help="A file or folder, in any encoding. By default, Python's standard library.", parser=_parse_path
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(help="About how long to train.")] = 45.0,
    steps: Annotated[int | None, typer.Option(min=1, help="Train for this many steps instead.")] = None,
    checkpoints: Annotated[
        Path | None,
        typer.Option(
            help="Keep checkpoints in this folder. By default they last until the run ends.", parser=_parse_path
        ),
    ] = None,
    optimizer: Annotated[
        OptimizerKind, typer.Option(help="With muon, embeddings and vectors use AdamW.")
    ] = OptimizerKind.adamw,
    device: Device = None,
) -> None:
    """Train a small byte-level GPT, and compare its optimizer step with torch's. Run it again to resume."""
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be a number above 0, not {seconds}")
    run_demo(read_text(text), choose_device(device), optimizer, Length(seconds, steps), checkpoints, _console())


@app.command()
def bench(
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Any of {', '.join(suite.NAMES)}. May be repeated."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time for each optimizer.")] = 30,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    output: Annotated[Path | None, typer.Option(help="Also write the JSON to this file.", parser=_parse_path)] = None,
    folder: Annotated[
        Path | None, typer.Option(help="Write the timed checkpoints here. Needs 8 GB.", parser=_parse_path)
    ] = None,
) -> None:
    """Time the optimizers, DTensors, whole steps, fine-tuning and checkpoints on this machine, against their peers."""
    settings = Settings(choose_device(device), steps, folder, _console(stderr=True))
    if folder is not None and not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise UsageError(f"cannot write {output}: give a file in a folder that exists")
    results = suite.run(workload, settings)
    text = json.dumps(results, indent=2)
    if as_json:
        print(text)
    else:
        suite.show(results, _console())
    if output is not None:
        output.write_text(text + "\n")
    if wrong := suite.disagreements(results):
        raise UsageError(f"results differ from the baseline's, so their times mean nothing: {', '.join(wrong)}")


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help=_CHECKPOINT_HELP, parser=_parse_path)],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show what a checkpoint holds, and check it for damage.

    The exit status is 1 if it is damaged, and 3 if it holds something that is not read, such as a pickled object.
    """
    report = inspection.examine(file)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        inspection.show(report, _console(), tensors)
    raise typer.Exit(0 if report["whole"] else 1)


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help=_CHECKPOINT_HELP, parser=_parse_path)],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Its suffix chooses the format.", parser=_parse_path)],
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Keep only the model.")] = False,
    positional: Annotated[bool, typer.Option("--positional", help="Name the parameters p0, p1, ...")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Rewrite a checkpoint in another format."""
    if target.is_file() and not force:
        raise UsageError(f"{target} exists; pass --force to replace it")
    written, left_out = conversion.convert(source, target, weights_only, positional)
    print(printable(f"wrote {target}: {', '.join(written) or 'nothing'}", sys.stdout.encoding))
    if left_out:
        print(f"left out, since the format has no place for them: {', '.join(left_out)}", file=sys.stderr)


def _console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is. File names and samples could otherwise be read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _print_to_stderr(message: str) -> None:
    print("fusestep:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _show_warning(message: Warning | str, *location: object, **more: object) -> None:
    """Print a warning without its source file and line, which mean nothing to someone who typed a command."""
    _print_to_stderr(f"warning: {message}")


def main() -> None:
    """Run the command in ``sys.argv``. An expected error prints a message, with no traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="fusestep")
    except (UsageError, FusestepError, OSError, torch.OutOfMemoryError) as error:
        _print_to_stderr(str(error))
        sys.exit(_NOT_READ if hasattr(error, "intact") or hasattr(error, "version") else 1)
