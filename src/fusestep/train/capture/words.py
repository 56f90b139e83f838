"""What a function's code mentions, as a guide to which outside values it may read."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple


class Words(NamedTuple):
    """``read`` has attributes and string constants. One that is only ever called, like ``step``, is in ``called``."""

    variables: frozenset[str] = frozenset()
    read: frozenset[str] = frozenset()
    called: frozenset[str] = frozenset()

    def joined(self, other: Words) -> Words:
        return Words(*map(frozenset.union, self, other))

    def mention(self, name: object, value: object) -> bool:
        return name in self.read or (name in self.called and callable(value))


@functools.lru_cache(maxsize=4096)
def words_of(code: types.CodeType) -> Words:
    variables, read, called = set(), set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            variables.add(instruction.argval)
        elif instruction.opname == "LOAD_METHOD" or (
            instruction.opname == "LOAD_ATTR" and "NULL|self" in instruction.argrepr
        ):
            called.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
            read.add(instruction.argval)
    for constant in code.co_consts:
        read.update(item for item in (constant if isinstance(constant, tuple) else [constant]) if isinstance(item, str))
    inner = [words_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return functools.reduce(Words.joined, inner, Words(frozenset(variables), frozenset(read), frozenset(called)))


def through_methods(kind: type, words: Words) -> Words:
    """``words``, and those of the class's methods and properties that they lead to."""
    done: set[str] = set()
    while waiting := {*words.read, *words.called, "__call__", "__getitem__", "__getattr__"} - done:
        done |= waiting
        for member in (getattr(kind, name, None) for name in waiting):
            code = getattr(member.fget if isinstance(member, property) else member, "__code__", None)
            words = words.joined(words_of(code)) if isinstance(code, types.CodeType) else words
    return words
