"""Every use of a private name of torch, Triton or llvmlite, in one file for each feature that needs them.

When a new release breaks fusestep, the fix belongs here. ``names.py`` says what happens meanwhile.
"""
