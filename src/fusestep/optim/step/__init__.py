"""One optimizer step: find the parameters, build a plan for them, and run it."""
