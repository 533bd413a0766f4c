import gc
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.harness import OURS, Bench
from benchmarks.wide import running, states
from benchmarks.wide.case import Case
from benchmarks.wide.catalogue import JOBS
from benchmarks.wide.chart import chart
from benchmarks.wide.race import Contender, race
from benchmarks.wide.report import table


@pytest.fixture(autouse=True)
def _unfreeze():
    yield
    gc.unfreeze()


def test_toy_rows_give_a_table_and_a_chart(tmp_path):
    rows = list(running.measure(Bench(tmp_path, 1), "toy.*numpy|toy of 20 .*torch", quick=True))
    results = json.loads(json.dumps({"rates": {}, "rows": rows}))
    assert [row.get("error") for row in rows] == [None] * 9
    assert all(row["name"] in table(results, results) for row in rows)
    assert ElementTree.fromstring(chart(results)).tag.endswith("svg")


@pytest.mark.parametrize("job", JOBS)
def test_each_contender_of_a_job_gives_the_right_result(job, tmp_path):
    for contender in JOBS[job](Case(lambda: states.toy(20), "numpy", ("pickle",), tmp_path)):
        contender.before()
        result = (contender.same_work or contender.run)()
        contender.after(result)
        assert contender.check(result), contender.name


def test_a_wrong_result_fails_its_row():
    wrong = Contender("peer", lambda: np.zeros(2), check=lambda found: states.same(found, np.ones(2)))
    with pytest.raises(AssertionError, match="peer gave a wrong result"):
        race([Contender(OURS, list), wrong], 1)
