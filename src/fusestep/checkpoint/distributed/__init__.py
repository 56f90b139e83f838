"""Saving and loading on several ranks. Read ``ranks.py`` first: it makes the ranks succeed or fail together.
Before that, ``meeting.py`` finds out which ranks have made the call.

``replicas.py`` fits the ranks of DDP into one file, using the hashes of ``digests.py``. ``partition.py`` gives each
rank its parameters where ranks hold different ones. The folder format of sharded runs is in ``formats/dcp/``.
"""
