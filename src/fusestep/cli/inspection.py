"""``fusestep inspect``: report what a checkpoint holds, and whether it is damaged."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from fusestep.checkpoint import files, store, tree
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats import safetensors
from fusestep.checkpoint.formats.base import Reader
from fusestep.checkpoint.formats.hugging_face.reader import HuggingFaceReader
from fusestep.checkpoint.formats.native import TensorNames
from fusestep.checkpoint.formats.torch_save import without_numpy
from fusestep.cli.support import printable
from fusestep.errors import DamagedCheckpoint

_MAX_JSON_LENGTH = 300

#: Reads a tensor's elements, a piece at a time.
_Scan = Callable[[Tensor], Iterable[Tensor]]


def examine(path: Path) -> dict[str, Any]:
    """Return a report on a checkpoint, ready for JSON. For a damaged file, it has as much as could be read."""
    report: dict[str, Any] = {"path": str(path), "whole": True, "problems": []}
    try:
        with files.errors_about("read", path):
            reader = store.open_any(path)
            report |= {"format": reader.format, "version": reader.version, "bytes": reader.size}
            checksums = reader.verify()
            report["checksums"] = {c.name: {"stored": f"{c.stored:016x}", "matches": c.matches} for c in checksums}
            report["problems"] += [f"the checksum fails for {c.name!r}" for c in checksums if not c.matches]
            if isinstance(reader, HuggingFaceReader):
                report |= {"unchecked": reader.unchecked, "unread": reader.unread}
            # In other formats, a failed checksum may mean that the description of the contents is damaged too.
            if reader.format == "fusestep" or not report["problems"]:
                contents = reader.contents() if isinstance(reader, Reader | HuggingFaceReader) else reader.merged()
                report |= _describe(contents, reader.scan)
    except DamagedCheckpoint as error:
        report["problems"] += getattr(error, "problems", [str(error)])  # a folder has one for each bad file
    report["whole"] = not report["problems"]
    return report


def _describe(contents: Contents, scan: _Scan) -> dict[str, Any]:
    """Return the report's entries for the step, each part (model, optimizer and so on) and each tensor."""
    names = TensorNames(contents)
    tree.encode(contents.to_tree(), names.add)
    tensors: dict[str, dict[str, Any]] = {
        name: {
            "part": names.parts[name],
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "bytes": tensor.numel() * tensor.element_size(),
            "nonfinite": _count_nonfinite(tensor, scan),
        }
        for name, tensor in names.tensors.items()
    }
    parts = {}
    for part in contents.parts:
        part_tensors = [tensor for tensor in tensors.values() if tensor["part"] == part]
        parts[part] = {
            "kind": _part_kind(contents, part),
            "tensors": len(part_tensors),
            "bytes": sum(t["bytes"] for t in part_tensors),
        }
    return {
        "step": contents.step,
        "metric": tree.encode(contents.metric, None),
        "extra": tree.encode(tree.map_leaves(contents.extra, without_numpy), lambda tensor, path: "?"),
        "parts": parts,
        "omitted": contents.omitted or {},
        "nonfinite": sum(tensor["nonfinite"] for tensor in tensors.values()),
        "tensors": tensors,
    }


def _part_kind(contents: Contents, part: str) -> str | None:
    """Return the class name saved for a part. For an optimizer saved without one, return the names of its rules."""
    groups = contents.optimizer["param_groups"] if part == "optimizer" and contents.optimizer else []
    rules = dict.fromkeys(_rule_name(group) for group in groups if "rule" in group)
    return contents.kinds.get(part) or ", ".join(rules) or None


def _rule_name(group: Mapping[str, Any]) -> str:
    """Return the name of a group's rule. Adam and AdamW share a rule, so ``decoupled_weight_decay`` decides."""
    name = str(group["rule"])
    return "adamw" if name == "adam" and group.get("decoupled_weight_decay") is True else name


def _count_nonfinite(tensor: Tensor, scan: _Scan) -> int:
    """Count the infinities and NaNs, a piece at a time to limit memory. Float8 is widened for ``isfinite``."""
    if tensor.dtype.to_real() not in safetensors.NAMES or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return sum(int(p.numel() - (p.to(wide) if p.element_size() == 1 else p).isfinite().sum()) for p in scan(tensor))


def show(report: Mapping[str, Any], console: Console, each_tensor: bool) -> None:
    """Print a report from ``examine``. Without ``each_tensor``, list only the tensors with non-finite values."""
    lines = [report["path"]]
    if "format" in report:
        version = "" if report["version"] is None else f", version {report['version']}"
        lines.append(f"format      {report['format']}{version}, {_format_bytes(report['bytes'])}")
    lines += [f"{key:<12}{_short_json(report[key])}" for key in ("step", "metric") if report.get(key) is not None]
    for name, part in report.get("parts", {}).items():
        size = f"{part['tensors']:,} tensors, {_format_bytes(part['bytes'])}" if part["tensors"] else None
        details = _short_json(report["extra"]) if name == "extra" else ", ".join(filter(None, [part["kind"], size]))
        lines.append(f"{name:<12}{details or 'saved'}")
    if report.get("omitted"):
        lines.append(f"left out    {len(report['omitted']):,} frozen weights")
    if report.get("unread"):
        lines.append(f"not read    {', '.join(report['unread'])}")
    if "checksums" in report:
        good, count = sum(c["matches"] for c in report["checksums"].values()), len(report["checksums"])
        lines.append(f"checksums   {f'{good:,} of {count:,} match' if count else 'none, so damage would not show'}")
        if count and (unchecked := report.get("unchecked")):
            lines[-1] += f"; none in {unchecked[0]}" + f" and {len(unchecked) - 1} more" * (len(unchecked) > 1)
    if "nonfinite" in report:
        lines.append(f"non-finite  {report['nonfinite']:,} values")
    for name, tensor in report.get("tensors", {}).items():
        if each_tensor or tensor["nonfinite"]:
            checksum = report["checksums"].get(name, {}).get("stored")
            details = ", ".join(
                filter(None, [f"{tensor['dtype']} {tensor['shape']}", _format_bytes(tensor["bytes"]), checksum])
            )
            lines.append(f"  {name}: {details}" + f", {tensor['nonfinite']:,} non-finite" * bool(tensor["nonfinite"]))
    lines += [f"DAMAGED: {problem}" for problem in report["problems"]]
    for line in lines:
        console.print(printable(line, console.encoding), soft_wrap=True)


def _short_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_JSON_LENGTH else f"{text[:_MAX_JSON_LENGTH]}..."


def _format_bytes(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
