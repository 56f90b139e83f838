"""The collectives of a step whose parameters are spread over several ranks.

``collective.py`` adds up the gradient norm. ``exchange.py`` moves Muon's sharded matrices to where they are multiplied.
"""
