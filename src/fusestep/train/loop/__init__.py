"""``Loop`` and its callbacks. The user's code takes each step; the loop counts, reports, validates, saves and resumes.

Read ``loop.py`` first. It uses ``position.py`` for its place in the data, ``metrics.py`` for reports, ``signals.py``
for interrupts and ``progress.py`` for the bar. The built-in callbacks are in ``control.py`` and ``logs.py``.
"""
