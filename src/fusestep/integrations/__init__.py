"""Adapters for other libraries. ``import fusestep`` loads none of them, so those libraries stay optional.

``transformers.py`` has a ``Trainer`` that leaves clipping to the optimizer.
"""
