"""A short, seeded run of each target of `tools.fuzz`, which needs no atheris."""

import json

import pytest
from effort import scaled, tally
from support import run

from tools.fuzz.__main__ import TARGETS

FUZZ = "import sys; sys.modules['atheris'] = None; from tools.fuzz.__main__ import main; {}; sys.exit(main())"
SLOW = ("schema", "nodes", "index", "jld2")


def fuzz(folder, target, count, sabotage="pass"):
    result = run(FUZZ.format(sabotage), target, "--blind", count, "--keep", folder, check=False)
    assert result.stdout.endswith("}\n"), result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result


@pytest.mark.parametrize("target", TARGETS)
def test_mutated_inputs_are_read_or_refused(tmp_path, target):
    facts, result = fuzz(tmp_path, target, scaled(80, 1000) if target in SLOW else scaled(200, 2000))
    assert (facts["findings"], result.returncode) == ([], 0), result.stdout
    assert 0 < facts["accepted"] < facts["executions"]
    tally["fuzz executions"] += facts["executions"]


@pytest.mark.parametrize(
    "bug, finding", [("{}[0]", "KeyError"), ("bytearray(1 << 30)", "MemoryError"), ("all(1 for _ in count())", "Hang")]
)
def test_the_fuzzer_reports_each_kind_of_finding(tmp_path, bug, finding):
    sabotage = (
        "from itertools import count; from nestsave.formats import burn; from tools.fuzz import target;"
        f"target.CPU_SECONDS = {0.2 if finding == 'Hang' else 10}; burn.read = lambda *_: {bug}"
    )
    facts, result = fuzz(tmp_path, "bpk", 0, sabotage)
    (name,) = facts["findings"]
    assert name.startswith(finding) and result.returncode == 1
    assert (tmp_path / "bpk/findings" / name).read_bytes().startswith(b"NRUB")
