"""``estimate_memory``: ``plans.py`` adds up each memory plan, from ``activations.py`` and ``buffers.py``."""
