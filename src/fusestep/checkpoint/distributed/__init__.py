"""Saving and loading by several ranks at once."""
