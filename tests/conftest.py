"""Fixtures that several test files use."""

import pytest

from stagewise.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Run a command in an empty folder, and return its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments):
        try:
            main([*command.split(), *arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run
