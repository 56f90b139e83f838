"""Let pickles from earlier releases find the classes that have moved since.

A pickle stores each class as a module and a name, so a pickled optimizer names internal modules. When you move or
rename a class that a release could pickle, add it here.
"""

from __future__ import annotations

import sys
from types import ModuleType

from fusestep.optim import builtin
from fusestep.optim.state.state_map import StateMap
from fusestep.rules.rule import Specialization

#: For each module as a pickle names it: the old names in it, and the classes that they mean today.
_MOVED: dict[str, dict[str, type]] = {
    "fusestep.optim.history": {"Histories": StateMap},
    "fusestep.rules.rule": {"Form": Specialization},
    "fusestep.optim.named": {
        name: getattr(builtin, name) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Lion", "Adan")
    },
}


def register() -> None:
    """Put each class under its old name. A module that no longer exists gets a stand-in in ``sys.modules``."""
    for module, classes in _MOVED.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).update(classes)
