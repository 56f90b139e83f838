"""Check on each step that the optimizer's plan still fits its tensors, before a kernel gets their addresses.

Read ``check.py`` first. It compares each step's *scan*, the address and fingerprint of every tensor, with the scan
from when the plan was made. ``scanner.py`` takes the scan, with the compiled loop in ``native/`` where it can, and
with ``python_scan.py`` otherwise.
"""
