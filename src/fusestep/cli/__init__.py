"""The ``fusestep`` command.

Read ``app.py`` first: it declares each command and its options. The work is done in ``demo/``, ``bench/`` and
``inspection.py``, and for ``convert`` in ``fusestep.checkpoint.conversion``.
"""

from fusestep.cli.app import main

__all__ = ["main"]
