"""Adapters for other libraries. ``import fusestep`` loads none of them, so those libraries stay optional.

``transformers.py``, ``lightning.py`` and ``timm.py`` are public. The files named ``_trainer_*`` serve the first.
"""
