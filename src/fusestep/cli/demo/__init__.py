"""``fusestep demo``: train a small GPT on real text, then time its optimizer step against torch's.

Read ``train.py`` first. It also shows ``capture``, ``Loop`` and ``CheckpointManager`` working together.
"""
