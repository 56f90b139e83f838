"""Every use of a private name of torch or Triton, in one file for each feature that needs them.

When a new release of either breaks fusestep, the fix belongs here.
"""
