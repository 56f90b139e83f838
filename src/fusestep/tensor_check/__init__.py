"""Prove on each step that the optimizer's plan still fits its tensors, before a kernel gets their addresses."""
