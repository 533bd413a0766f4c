import pytest
from restoring.runs import RUNS, digest, trained
from support import run


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumed_in_a_new_process_equals_one_that_never_stopped(path, name):
    start, step, _ = RUNS[name]()
    state = trained(step, start(seed=0), 4)
    halfway = digest(state, path)
    expected = digest(trained(step, state, 4), path.with_suffix(".whole"))
    code = "import sys; from restoring.runs import resume; print(resume(*sys.argv[1:]))"
    assert run(code, name, path).stdout.split()[-1] == expected != halfway
