"""Find the names that a function's bytecode mentions, as a guide to which Python state it may read."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, cast


class CodeNames(NamedTuple):
    """The names that some code mentions.

    Attributes:
        global_names: The global variables that it loads or stores.
        read: The attributes that it loads or stores, and its string constants, which ``getattr`` may be given.
        called: The attributes that it calls as methods. They are kept apart so that ``opt.step()`` does not make a
            counter named ``step`` look as if it were read.
    """

    global_names: frozenset[str] = frozenset()
    read: frozenset[str] = frozenset()
    called: frozenset[str] = frozenset()

    def union(self, other: CodeNames) -> CodeNames:
        return CodeNames(*map(frozenset.union, self, other))

    def mentions(self, name: object, value: object) -> bool:
        """Return whether the code may use an attribute that has this name and value."""
        return name in self.read or (name in self.called and callable(value))


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> CodeNames:
    """Return the names that ``code`` mentions, including those in its nested functions."""
    global_names, read, called = set(), set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            global_names.add(instruction.argval)
        elif instruction.opname == "LOAD_METHOD" or (
            instruction.opname == "LOAD_ATTR" and "NULL|self" in instruction.argrepr
        ):
            called.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "STORE_ATTR", "LOAD_SUPER_ATTR"):
            read.add(instruction.argval)
    for constant in code.co_consts:
        read.update(item for item in (constant if isinstance(constant, tuple) else [constant]) if isinstance(item, str))
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return functools.reduce(
        CodeNames.union, inner, CodeNames(frozenset(global_names), frozenset(read), frozenset(called))
    )


def methods_reached(classes: Sequence[type], names: CodeNames) -> tuple[list[types.FunctionType], CodeNames]:
    """Return the methods of these classes that ``names`` can lead to, and ``names`` extended by theirs.

    Methods that are called without being named, such as ``forward``, are always included.
    """
    methods: list[types.FunctionType] = []
    done: set[str] = set()
    while pending := {*names.read, *names.called, "__call__", "__getitem__", "__getattr__", "forward"} - done:
        done |= pending
        for namespace in map(vars, classes):
            for name in sorted(pending & namespace.keys()):
                member = namespace[name].fget if isinstance(namespace[name], property) else namespace[name]
                if isinstance(member, types.FunctionType | staticmethod | classmethod):
                    function = inspect.unwrap(getattr(member, "__func__", None) or cast(Any, member))
                    if isinstance(function, types.FunctionType):
                        methods.append(function)
                        names = names.union(names_in(function.__code__))
    return methods, names
