import json

import pytest
from click.testing import CliRunner

from nestsave.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty directory. With --json, the result has the parsed `facts`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        if "--json" in arguments and result.stdout:
            result.facts = json.loads(result.stdout, parse_constant=pytest.fail)
        return result

    return invoke
