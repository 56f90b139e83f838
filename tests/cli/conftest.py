import sys

import pytest

from fusestep.cli import main


@pytest.fixture
def fusestep(monkeypatch, capsys):
    """Return a function that runs the command in this process, and gives its exit status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusestep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call
