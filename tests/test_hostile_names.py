"""A file can name anything. Whatever reads it imports nothing and runs nothing."""

import json

from effort import tally
from support import run


def test_no_kind_and_no_name_runs_or_imports_anything(tmp_path):
    counts = json.loads(run("import sys, traps; traps.main(sys.argv[1])", tmp_path).stdout)
    assert counts["loaded"] > counts["refused"] > 0
    tally["files that name code"] += sum(counts.values())
