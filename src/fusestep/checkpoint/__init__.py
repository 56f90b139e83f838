"""Checkpoints: what one holds, how it is taken from and put into live objects, and its file formats."""
