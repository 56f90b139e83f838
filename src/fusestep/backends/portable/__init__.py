"""The portable back end, ``backend="torch"``. It runs a step on any device, with torch's own operators.

Read ``launch.py`` first. Once in each step it waits for the device, and makes the step's decisions on the host. Every
coefficient is then a Python number, so ``batches.py`` can update many tensors with each of torch's foreach operators,
in the order that ``in_place.py`` works out. A pass with rows, columns or reductions goes to ``single.py``, which takes
one tensor at a time.
"""
