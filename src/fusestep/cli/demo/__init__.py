"""``fusestep demo``: a small GPT trained on real text."""
