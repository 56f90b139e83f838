"""The mathematics of the optimizers. A *rule* is the update of one parameter, as a few lines of tensor arithmetic.

Each built-in rule is here under its optimizer's name, for use as the ``"rule"`` of a parameter group, or as a part of
your own. Only the schedule-free rule is not, since it needs its optimizer's ``eval()``. ``global_sum`` and
``orthogonalize`` are for rules to call. Write a rule with the decorator ``fusestep.rule``.
"""

# Read lion.py for the shortest example, then rule.py for how a rule declares its state and keywords. Rules know
# nothing of devices, dtypes or clipping: compiler/ traces them, and backends/ turns the result into kernels.
#
# To add an optimizer:
#
# 1. Write its rule in a new file here, and export it below. If the state dict of its reference is not shaped like that
#    of torch's Adam, say how with the decorator in torch_format.py.
# 2. Give it a constructor in optim/, with the arguments, defaults and state keys of its reference.
# 3. Export that from fusestep/__init__.py, and run `python tests/test_structure.py > tests/public-names.txt`.
# 4. Add a row to TABLE in tests/references.py. If no package has the optimizer, write a plain one in tests/papers.py.
# 5. List it in the README, docs/reference/api/optimizers.md and docs/reference/state-dicts.md.

from fusestep.rules.adadelta import adadelta
from fusestep.rules.adafactor import adafactor, transformers_adafactor
from fusestep.rules.adagrad import adagrad
from fusestep.rules.adam import adam
from fusestep.rules.adamax import adamax
from fusestep.rules.adan import adan
from fusestep.rules.ademamix import ademamix
from fusestep.rules.asgd import asgd
from fusestep.rules.came import came
from fusestep.rules.functions import global_sum, orthogonalize
from fusestep.rules.lamb import lamb
from fusestep.rules.lars import lars
from fusestep.rules.lion import lion
from fusestep.rules.muon import muon, normuon
from fusestep.rules.nadam import nadam
from fusestep.rules.prodigy import prodigy
from fusestep.rules.radam import radam
from fusestep.rules.rmsprop import rmsprop
from fusestep.rules.rprop import rprop
from fusestep.rules.sgd import sgd
from fusestep.rules.sparse_adam import sparse_adam
from fusestep.rules.stable_adamw import stable_adamw

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adan",
    "ademamix",
    "asgd",
    "came",
    "global_sum",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "normuon",
    "orthogonalize",
    "prodigy",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparse_adam",
    "stable_adamw",
    "transformers_adafactor",
]
