"""What a function's code mentions, as a guide to which outside values it may read."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from typing import Any, NamedTuple, cast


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


def methods_reached(kind: type, words: Words) -> tuple[list[types.FunctionType], Words]:
    """The functions of the class and its bases that ``words`` lead to, and ``words`` with theirs."""
    found: list[types.FunctionType] = []
    done: set[str] = set()
    while waiting := {*words.read, *words.called, "__call__", "__getitem__", "__getattr__", "forward"} - done:
        done |= waiting
        for members in map(vars, kind.__mro__):
            for name in sorted(waiting & members.keys()):
                member = members[name].fget if isinstance(members[name], property) else members[name]
                if isinstance(member, types.FunctionType | staticmethod | classmethod):
                    function = inspect.unwrap(getattr(member, "__func__", None) or cast(Any, member))
                    if isinstance(function, types.FunctionType):
                        found.append(function)
                        words = words.joined(words_of(function.__code__))
    return found, words
