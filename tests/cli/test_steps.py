import json
import os

from click.testing import CliRunner
from support import weights

import nestsave
from nestsave.cli import main


def test_a_directory_lists_its_steps(tmp_path):
    history = nestsave.History(tmp_path, incremental=True)
    for step, metrics in ((1, None), (900, {"loss": 0.25, "\x1b": float("nan")}), (600, None)):
        history.save(step, weights(250_000), metrics)
    os.truncate(history.path(1), 600)
    header, *rows = CliRunner().invoke(main, ["inspect", str(tmp_path)]).stdout.splitlines()
    assert header.split() == ["step", "saved", "size", "loss", "\\x1b"]
    assert rows[0].split() == ["1", "damaged"]
    assert [row.split()[3:] for row in rows[1:]] == [["1.0", "MB", "0.25", "nan"], ["1.0", "MB", "latest"]]
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(tmp_path), "--json"]).stdout)
    assert (facts["latest"], facts["steps"][1]["metrics"]["loss"]) == (600, 0.25)
