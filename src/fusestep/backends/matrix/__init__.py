"""The matrix products behind ``orthogonalize``, which work on stacks of equal matrices between two passes of a rule.

``backends/launcher.py`` has the order of work. ``task.py`` says what is to be done with one tensor, ``schedule.py``
chooses the products, and ``workspace.py`` decides which tensors share the memory at a time.
"""
