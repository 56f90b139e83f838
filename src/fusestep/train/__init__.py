"""Whole training steps, above the optimizer.

``capture/`` records a step and replays it without its Python. ``loop/`` holds ``Loop`` and its callbacks, which run
steps over a data loader.
"""
