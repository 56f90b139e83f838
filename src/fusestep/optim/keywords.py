"""Check the keywords that an optimizer's constructor was given, and turn them into the groups' defaults."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusestep.backends.backend import Scalars
from fusestep.optim.options import COMMON_OPTIONS, STORAGE_OPTIONS, average_options, read_group
from fusestep.rules.rule import REQUIRED, Rule
from fusestep.rules.weight_average import AVERAGE_OPTIONS
from fusestep.validation import choices, invalid, plain_sequence, spelled_dtype


class Keywords(NamedTuple):
    """A constructor's keywords, sorted by where they go."""

    #: What a group starts from, and the names in it that were passed, as opposed to the rule's defaults.
    defaults: dict[str, Any]
    given: frozenset[str]
    #: The storage options that differ from their defaults.
    storage: dict[str, Any]
    #: The optimizer's own keywords that a rule may also have.
    own: dict[str, Any]


def read_keywords(
    cls: type, rule: Rule, options: dict[str, Any], storage: dict[str, Any], own: dict[str, Any]
) -> Keywords:
    """Check a constructor's keywords. If the rule has one of the names in ``own``, that value goes to the rule."""
    if not isinstance(rule, Rule):
        raise invalid("rule", rule, "decorate a function with @fusestep.rule")
    names, averaging = [keyword.name for keyword in rule.keywords], average_options(rule)
    options = options | {name: value for name, value in own.items() if name in names and value is not None}
    for option in sorted(options.keys() - {*names, *averaging, *COMMON_OPTIONS}):
        raise invalid(option, options[option], choices(option, constructor_options(cls, rule), "options"))
    storage = plain_options(storage, rule)
    # A group names the average only if it has one. Its state dict then never switches off another optimizer's.
    options = {key: value for key, value in options.items() if value is not None or key not in averaging}
    defaults = {k.name: k.default for k in rule.keywords if k.default is not REQUIRED} | {"maximize": False}
    defaults |= plain_options(options, rule)
    if all(name in defaults for name in names):
        read_group(defaults | storage, None, rule, Scalars([]))
    return Keywords(
        defaults,
        frozenset(options),
        {key: value for key, value in storage.items() if value != STORAGE_OPTIONS[key][0]},
        {name: None if name in names else value for name, value in own.items()},
    )


def plain_options(options: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Return options from a config file as code would give them: lists as tuples, and a dtype's name as the dtype.

    A state dict then holds only plain values. A storage option that is ``None`` counts as not given.
    """
    names = {keyword.name for keyword in rule.keywords}
    return {
        key: spelled_dtype(value) if key == "state_dtype" else plain_sequence(value) if key in names else value
        for key, value in options.items()
        if value is not None or key not in STORAGE_OPTIONS
    }


def constructor_options(cls: type, rule: Rule | None = None) -> dict[str, Any]:
    """Return the keywords that an optimizer's class takes, with the defaults that its constructors or ``rule`` give."""
    options: dict[str, Any] = {}
    for constructor in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(constructor).parameters.values())[2:]  # after ``self`` and ``params``
        for parameter in (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)):
            options.setdefault(parameter.name, parameter.default)
        if "rule" in options or all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    for keyword in rule.keywords if rule else ():
        options.setdefault(keyword.name, keyword.default)
    for name in (*(average_options(rule) if rule else AVERAGE_OPTIONS), *COMMON_OPTIONS):
        options.setdefault(name, None)
    options.pop("rule", None)
    return options
