"""Take gradients as backward produces them, for ``in_backward=True`` and ``offload="all"``.

Start with ``taker.py``, which decides what happens to each gradient and when. ``hooks.py`` gets it called,
``passes.py`` tells one backward pass from the next, and ``refusals.py`` keeps it off gradients that are not final.
``outsiders.py`` and ``gradients.py`` are for other code that looks for a gradient which was taken.
"""
