"""Declare which rules are *lazy*: given a sparse gradient, they leave the rows that it lacks as they are.

A step then needs to touch only the rows that are present. Any other rule sees zeros for the missing rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fusestep.rules.rule import Rule
from fusestep.validation import real_number

_ALWAYS_LAZY: set[Rule] = set()
_LAZY_WITHOUT: dict[Rule, tuple[str, ...]] = {}


def always_lazy(rule: Rule) -> Rule:
    """Declare that a rule is applied only to the elements that a sparse gradient has, even to those that are zero."""
    _ALWAYS_LAZY.add(rule)
    return rule


def lazy_without(*keywords: str) -> Callable[[Rule], Rule]:
    """Return a decorator which declares that a zero gradient changes nothing, as long as these keywords are 0."""

    def declare(rule: Rule) -> Rule:
        _LAZY_WITHOUT[rule] = keywords
        return rule

    return declare


def is_always_lazy(rule: Rule) -> bool:
    return rule in _ALWAYS_LAZY


def is_lazy_under(rule: Rule, group: Mapping[str, Any]) -> bool:
    """Return whether the rule is lazy with a group's options. A number on a GPU counts as not 0, rather than wait."""
    if rule in _LAZY_WITHOUT:
        return all(real_number(rule._value(group, keyword)) == 0 for keyword in _LAZY_WITHOUT[rule])
    return rule in _ALWAYS_LAZY
