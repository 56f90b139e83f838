"""Helpers for ``DTensor`` parameters: their local shards, and the process groups of their meshes."""
