"""Helpers for ``DTensor`` parameters.

``shards.py``, the one to read first, gives this rank's shard of a tensor. ``meshes.py`` gives the process groups of
device meshes.
"""
