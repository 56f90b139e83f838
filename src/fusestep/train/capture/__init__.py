"""Record a whole training step, verify the recording, and replay it without running the step's Python.

Read ``step.py`` first: it decides for each call whether to run eagerly, record, verify or replay. In this folder,
the *step function* is the function that the user decorated, and a *fused step* is an optimizer's ``step()`` inside it.
"""
