"""The ``fusestep`` command."""

from fusestep.cli.app import main

__all__ = ["main"]
