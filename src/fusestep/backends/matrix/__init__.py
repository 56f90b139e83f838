"""Muon's matrix products: orthogonalise stacks of equal matrices, between two elementwise updates.

Read ``launch.py`` first, for the order of work. ``task.py`` says what is to be done with one tensor, ``schedule.py``
chooses the products, and ``workspace.py`` decides which tensors share the memory at a time.
"""
