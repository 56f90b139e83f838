"""Whole training steps: capturing one, and a loop to drive it."""
