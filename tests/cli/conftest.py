"""Runs the command inside the test's process."""

import json

import pytest

from capyflash.cli.main import main


@pytest.fixture
def command(capsys):
    """Gives stdout, parsed if it is JSON; with `fails`, the one line of the error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([*map(str, arguments), "--log-level", "error"])
        out, err = capsys.readouterr()
        assert status == fails, err
        if fails:
            assert not out and err.startswith("error: ") and err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return run
