"""Rewrite a checkpoint in another format, for ``fusestep convert``."""

from __future__ import annotations

import warnings
from pathlib import Path

from fusestep.checkpoint import files, formats, names, store
from fusestep.checkpoint.api import has_dynamic_scale
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats.hugging_face.reader import HuggingFaceReader
from fusestep.errors import CheckpointMismatch, FusestepWarning, UnsupportedContent, UnsupportedFormat
from fusestep.optim.state.matching import saved_names
from fusestep.rules.state_keys import CODES
from fusestep.rules.torch_format import format_of_saved


def convert(source: Path, target: Path, weights_only: bool, positional: bool) -> tuple[tuple[str, ...], list[str]]:
    """Write ``source`` in the format that the suffix of ``target`` chooses.

    Return the parts that were written, and the parts and files that were left out because that format cannot hold them.
    """
    if target.suffix.lower() not in formats.SUFFIXES:
        raise UnsupportedFormat(f"cannot tell the format of {target}; end it in .safetensors, .oam or .pt", path=target)
    with files.errors_about("read", source):
        opened = store.open_any(source, weights_only)
        contents = store.read_whole(opened, not weights_only)
    with files.errors_about("convert", source):
        if weights_only:
            if contents.model is None:
                raise CheckpointMismatch("it has no model")
            contents = Contents(
                model=contents.model, buffers=contents.buffers, omitted=contents.omitted, oam=contents.oam
            )
        left_out = []
        if isinstance(opened, HuggingFaceReader):
            if positional or (formats.format_of(target) == "oam" and _has_unnamed_state(contents)):
                raise UnsupportedContent(
                    "it does not keep the order of the model's parameters, which --positional and the optimizer of an "
                    ".oam file need; load it into the model, and save that with fusestep.save"
                )
            left_out += [] if weights_only else opened.unread
        if contents.ranks and formats.format_of(target) != "native":
            contents = contents.replace(ranks=None)
            left_out.append("what differs on other ranks")
        if formats.format_of(target) == "oam":
            parts = [part for part in contents.parts if part not in ("model", "optimizer")]
            contents = contents.replace(**dict.fromkeys(parts))
            left_out += parts + ["the dynamic loss scale"] * has_dynamic_scale(contents)
        if positional:
            contents = names.to_positional(contents)
    formats.write(target, formats.writer(target, contents))
    if formats.format_of(target) == "torch" and _has_8bit_state(contents):
        warnings.warn(
            "its 8-bit moments stay packed, which torch's optimizers cannot read; "
            "give those the state with fusestep.load",
            FusestepWarning,
            stacklevel=2,
        )
    elif formats.format_of(target) == "torch" and _needs_converting(contents):
        warnings.warn(
            "its optimizer's state stays in fusestep's form, which the package that it replaces would misread; "
            "give that one the state with fusestep.load",
            FusestepWarning,
            stacklevel=2,
        )
    return contents.parts, left_out


def _has_unnamed_state(contents: Contents) -> bool:
    groups = contents.optimizer["param_groups"] if contents.optimizer else ()
    return any(group["params"] and not saved_names(group) for group in groups)


def _needs_converting(contents: Contents) -> bool:
    """Return whether a rule's reference could not continue from our state dict as it is."""
    groups = contents.optimizer["param_groups"] if contents.optimizer else ()
    return any(group.get("cautious") is True or format_of_saved(group).is_unlike_ours for group in groups)


def _has_8bit_state(contents: Contents) -> bool:
    entries = contents.optimizer["state"].values() if contents.optimizer else ()
    return any(str(key).endswith(CODES) for entry in entries for key in entry)
