"""One optimizer step.

The first step checks every tensor (``params.py``) and compiles kernels for them (``build.py``), which gives a ``Plan``.
Each later step shows that the plan still fits, and runs it (``sequence.py``).
"""
