"""The mathematics of the optimizers. A *rule* is the update of one parameter, as a few lines of tensor arithmetic.

Read ``lion.py`` for the shortest example, then ``rule.py`` for how a rule declares its state and keywords. Rules know
nothing of devices, dtypes or clipping: ``compiler/`` traces them, and ``backends/`` turns the result into kernels.

To add an optimizer:

1. Write its rule in a new file here. If torch has the same optimizer, and its state dict has no ``step`` or lacks one
   of your options, say so with the decorator in ``torch_format.py``.
2. Give it a constructor in ``optim/builtin.py``. If torch has it too, keep torch's arguments, defaults and state keys.
3. Export that from ``fusestep/__init__.py``, and run ``python tests/test_structure.py > tests/public-names.txt``.
4. Add a row to ``TABLE`` in ``tests/optim/test_table.py``. If torch has no optimizer of that name to compare with,
   write a plain one in ``tests/papers.py``.
5. List it in the README, ``docs/reference/api/optimizers.md`` and ``docs/reference/state-dicts.md``.
"""
